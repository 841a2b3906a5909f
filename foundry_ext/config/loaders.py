"""The settings of the `text` and `text_denoising` loaders."""

import codecs
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from foundry_ext.config.values import AnyCase, Count, NonNegative, Number, Whole
from foundry_ext.errors import nearest_hint

PYTHON_DOCS = "builtin:python-docs"
_PYTHON_DOCS_EVAL_FRACTION = 0.05

# These tune how Foundry streams shards during a run. We read the shards once, into the token cache.
_STREAMING_ONLY = (
    "predownload",
    "cache_limit",
    "partition_algo",
    "num_canonical_nodes",
    "shuffle_algo",
    "shuffle_block_size",
    "sampling_method",
    "sampling_granularity",
    "batching_method",
)
_MDS_ONLY = (
    "download_retry",
    "download_timeout",
    "validate_hash",
    "keep_zip",
    "allow_unsafe_types",
    "token_encoding_type",
    *_STREAMING_ONLY,
)


def _listed(value: Any) -> Any:
    return value if value is None or isinstance(value, list | tuple) else [value]


def _listed_pairs(value: Any) -> Any:
    is_one_pair = isinstance(value, list | tuple) and value and not isinstance(value[0], list | tuple)
    return [value] if is_one_pair else value


class Strict(BaseModel):
    """A block of settings that refuses keys it doesn't know."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, defer_build=True)


class ShardOptions(Strict):
    """Where MDS shards are and how to fetch them."""

    local: str | None = None
    remote: str | None = None
    split: str | None = None
    download_retry: Count | None = None
    download_timeout: Annotated[Number, Field(gt=0)] | None = None
    validate_hash: str | None = None
    keep_zip: bool | None = None


class StreamOptions(ShardOptions):
    """One entry of `dataset.streams`."""

    proportion: NonNegative | None = None
    repeat: NonNegative | None = None
    choose: Annotated[Whole, Field(ge=0)] | None = None

    @model_validator(mode="after")
    def _one_place_and_one_weight(self) -> Self:
        if not (self.local or self.remote):
            raise ValueError("a stream needs `local`, `remote` or both")
        if sum(weight is not None for weight in (self.proportion, self.repeat, self.choose)) > 1:
            raise ValueError("give only one of `proportion`, `repeat` and `choose`")
        return self


class DatasetOptions(ShardOptions):
    """The `dataset` block."""

    path: Annotated[list[str] | None, BeforeValidator(_listed)] = None
    hf_name: str | None = None
    hf_kwargs: dict[str, Any] | None = None
    streams: dict[str, StreamOptions] | None = None
    text_field: str = "text"
    encoding: str | None = None
    cache_dir: str | None = None

    max_seq_len: Annotated[Whole, Field(ge=2)] | None = None
    eval_fraction: Annotated[Number, Field(ge=0, lt=1)] | None = None
    use_held_out: bool = False
    mask_documents: bool = False
    shuffle: bool | None = None
    shuffle_seed: Annotated[Whole, Field(ge=0, lt=2**64)] | None = None
    epoch_size: Count | None = None

    token_encoding_type: Literal["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"] = (
        "int64"
    )
    allow_unsafe_types: bool = False
    predownload: Any = None
    cache_limit: Any = None
    partition_algo: Any = None
    num_canonical_nodes: Any = None
    shuffle_algo: Any = None
    shuffle_block_size: Any = None
    sampling_method: Any = None
    sampling_granularity: Any = None
    batching_method: Any = None
    packing_ratio: Any = None
    max_leftover_bins_to_keep: Any = None

    @field_validator("path")
    @classmethod
    def _known_builtin(cls, paths: list[str] | None) -> list[str] | None:
        for path in paths or ():
            if not path.strip():
                raise ValueError("is empty: name a file, a folder or a glob")
            if path.startswith("builtin:") and path != PYTHON_DOCS:
                raise ValueError(f"'{path}' doesn't exist.{nearest_hint(path, [PYTHON_DOCS])}")
            if path == PYTHON_DOCS and paths != [path]:
                raise ValueError(f"{PYTHON_DOCS} can't be listed with other paths")
        return paths

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        if name is None:
            return None
        try:
            "a".encode(name)  # unlike a look-up, this also refuses codecs such as base64
        except LookupError:
            raise ValueError(f"'{name}' is not a text encoding: try utf-8, cp1252 or latin-1") from None
        return codecs.lookup(name).name

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        sources = [self.path, self.hf_name, self.local or self.remote, self.streams]
        if sum(map(bool, sources)) != 1:
            raise ValueError("give exactly one of `path`, `hf_name`, `local`/`remote` and `streams`")
        applies = {
            **dict.fromkeys(_MDS_ONLY, (self.is_mds, "MDS shards")),
            "split": (not self.path, "`hf_name` and MDS shards"),
            "hf_kwargs": (bool(self.hf_name), "`hf_name`"),
            "encoding": (bool(self.path), "`path`"),
        }
        for key, (does_apply, source) in applies.items():
            if self.is_given(key) and not does_apply:
                raise ValueError(f"`{key}` applies only to {source}; remove it")
        if self.use_held_out and not self.held_out_fraction:
            raise ValueError("`use_held_out` needs the training loader's `eval_fraction`")
        if len({stream.proportion is None for stream in (self.streams or {}).values()}) > 1:
            raise ValueError("give `proportion` to every stream or to none")
        return self

    @property
    def is_mds(self) -> bool:
        return bool(self.local or self.remote or self.streams)

    @property
    def held_out_fraction(self) -> float:
        if self.eval_fraction is not None:
            return self.eval_fraction
        return _PYTHON_DOCS_EVAL_FRACTION if self.path == [PYTHON_DOCS] else 0.0

    def is_given(self, key: str) -> bool:
        return key in self.model_fields_set and getattr(self, key) is not None


class DenoiserOptions(Strict):
    """The `mixture_of_denoisers` block. `weights` and `prefixes` list span denoisers first."""

    preset: Annotated[Literal["ul2"] | None, AnyCase] = None
    span_mean_lengths_and_ratios: Annotated[
        list[tuple[Annotated[Number, Field(ge=1)], Annotated[Number, Field(gt=0, lt=1)]]] | None,
        BeforeValidator(_listed_pairs),
    ] = None
    sequence_mask_ratios: Annotated[
        list[Annotated[Number, Field(gt=0, le=1)]] | None, BeforeValidator(_listed)
    ] = None
    weights: Annotated[list[NonNegative] | None, BeforeValidator(_listed)] = None
    prefixes: Annotated[list[str | None] | None, BeforeValidator(_listed)] = None
    decoder_only_format: bool | None = None
    context_eos: bool | None = None

    # Foundry 0.6
    allow_pad_trimming: bool = False
    prefix_function: Any = None
    truncate_raw_tokens_to: Annotated[Count | Literal["min", "max"] | None, AnyCase] = None

    @field_validator("prefix_function")
    @classmethod
    def _only_null(cls, function: Any) -> None:
        if function is not None:
            raise ValueError("can only be null, for no prefixes. List your own under `prefixes`")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        lists = (self.span_mean_lengths_and_ratios, self.sequence_mask_ratios)
        if self.preset and self.listed_count:
            raise ValueError("give either `preset` or your own denoisers, not both")
        if not self.preset and not self.listed_count and lists[0] is not None:
            raise ValueError("lists no denoiser: add a span such as [3, 0.15], or use `preset: ul2`")
        count = 7 if self.preset else self.listed_count or 1
        for key, values in (("weights", self.weights), ("prefixes", self.prefixes)):
            if values is not None and len(values) != count:
                raise ValueError(
                    f"`{key}` needs one entry per denoiser, {count} in all, but has {len(values)}"
                )
        if self.weights is not None and not any(self.weights):
            raise ValueError("at least one of `weights` must be above zero")
        if self.without_prefixes and self.prefixes:
            raise ValueError("`prefix_function: null` turns `prefixes` off; remove one of them")
        return self

    @property
    def listed_count(self) -> int:
        return len(self.span_mean_lengths_and_ratios or ()) + len(self.sequence_mask_ratios or ())

    @property
    def without_prefixes(self) -> bool:
        return "prefix_function" in self.model_fields_set


class TextLoaderOptions(Strict):
    """The `text` loader."""

    name: str | None = None
    label: str | None = None
    metric_names: list[str] | None = None
    dataset: DatasetOptions
    drop_last: bool | None = None
    num_workers: Annotated[Whole, Field(ge=0)] = 0
    pin_memory: bool | None = None
    prefetch_factor: Count | None = None
    persistent_workers: bool = True
    timeout: NonNegative = 0

    def unneeded_settings(self) -> list[tuple[str, str]]:
        """Foundry's keys that are set but have nothing to do here, each with the reason."""
        reasons = {
            **dict.fromkeys(_STREAMING_ONLY, "shards are read once into the token cache and shuffled there"),
            **dict.fromkeys(("packing_ratio", "max_leftover_bins_to_keep"), "documents are always joined"),
        }
        return [(f"dataset.{key}", reason) for key, reason in reasons.items() if self.dataset.is_given(key)]


class DenoisingLoaderOptions(TextLoaderOptions):
    """The `text_denoising` loader."""

    mixture_of_denoisers: DenoiserOptions | None = None

    @model_validator(mode="after")
    def _no_document_masks(self) -> Self:
        if self.dataset.mask_documents:
            raise ValueError(
                "`dataset.mask_documents` is for the `text` loader: a denoising row is one example, "
                "whose targets need all of its input. Remove the key"
            )
        return self

    def unneeded_settings(self) -> list[tuple[str, str]]:
        unneeded = super().unneeded_settings()
        if self.mixture_of_denoisers and self.mixture_of_denoisers.allow_pad_trimming:
            reason = "text is cut to fill the rows, and batches keep one shape"
            unneeded.append(("mixture_of_denoisers.allow_pad_trimming", reason))
        return unneeded


def loader_schema(loader: Mapping[str, Any]) -> type[TextLoaderOptions] | None:
    """The schema of a loader of ours. None for the others, which include Foundry's `text` over MDS shards."""
    if loader.get("name") == "text_denoising":
        return DenoisingLoaderOptions
    if loader.get("name") != "text":
        return None
    dataset = loader.get("dataset")
    given = {key for key, value in dataset.items() if value} if isinstance(dataset, Mapping) else set()
    is_foundrys = given & {"local", "remote", "streams"} and not given & {"path", "hf_name"}
    return None if is_foundrys else TextLoaderOptions
