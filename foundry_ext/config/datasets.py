"""The `dataset` blocks of our loaders."""

import codecs
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from foundry_ext.config.values import AnyCase, Count, NonNegative, Number, TimeWithUnit, Whole, split_time
from foundry_ext.errors import nearest_hint

PYTHON_DOCS = "builtin:python-docs"
_PYTHON_DOCS_EVAL_FRACTION = 0.05

# These tune how Foundry streams shards during a run. We read the shards once, into the token cache.
STREAMING_ONLY = (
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
    *STREAMING_ONLY,
)


def listed(value: object) -> Any:
    return value if value is None or isinstance(value, list | tuple) else [value]


class Strict(BaseModel):
    """A block of settings that refuses keys it doesn't know."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, defer_build=True)


class FileOptions(Strict):
    """Files, and how to read them."""

    path: Annotated[list[str] | None, BeforeValidator(listed)] = None
    encoding: str | None = None
    quoted: bool | None = None
    max_unknown_share: Annotated[Number, Field(ge=0, le=1)] | None = None
    eval_fraction: Annotated[Number, Field(ge=0, lt=1)] | None = None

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

    @property
    def held_out_fraction(self) -> float:
        if self.eval_fraction is not None:
            return self.eval_fraction
        return _PYTHON_DOCS_EVAL_FRACTION if self.path == [PYTHON_DOCS] else 0.0

    def is_given(self, key: str) -> bool:
        return key in self.model_fields_set and getattr(self, key) is not None


class CachedDataset(FileOptions):
    """What the `dataset` blocks of all our loaders have."""

    cache_dir: str | None = None
    max_seq_len: Annotated[Whole, Field(ge=2)] | None = None
    use_held_out: bool = False
    shuffle: bool | None = None
    shuffle_seed: Annotated[Whole, Field(ge=0, lt=2**64)] | None = None

    @model_validator(mode="after")
    def _something_is_held_out(self) -> Self:
        if self.use_held_out and not self.holds_out:
            raise ValueError("`use_held_out` needs the training loader's `eval_fraction`")
        return self

    @property
    def holds_out(self) -> bool:
        return bool(self.held_out_fraction)


class FinetuningDataset(CachedDataset):
    """The `dataset` block of our `finetuning` loader."""

    hf_name: str | None = None
    hf_kwargs: dict[str, Any] | None = None
    split: str | None = None
    prompt_field: str | None = None
    response_field: str | None = None
    messages_field: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    packing: bool | None = None
    keep_fields: Annotated[list[str] | None, BeforeValidator(listed)] = None
    preferences: bool | None = None

    # Foundry's
    packing_ratio: Annotated[Number, Field(ge=1)] | Literal["auto"] | None = None
    decoder_only_format: bool | None = None
    allow_pad_trimming: bool | None = None
    bos_token_id: Whole | None = None
    eos_token_id: Whole | None = None
    target_prompts: Annotated[Literal["none"] | None, AnyCase] = None
    target_responses: Annotated[Literal["all"] | None, AnyCase] = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.path == [PYTHON_DOCS]:
            raise ValueError(f"{PYTHON_DOCS} is plain text; `finetuning` needs pairs or conversations")
        if bool(self.path) == bool(self.hf_name):
            raise ValueError("give exactly one of `path` and `hf_name`")
        if self.path and (self.split or self.hf_kwargs):
            raise ValueError("`split` and `hf_kwargs` apply only to `hf_name`; remove them")
        if self.messages_field and (self.prompt_field or self.response_field):
            raise ValueError("give either `messages_field` or `prompt_field` and `response_field`")
        if self.preferences and (self.messages_field or self.response_field):
            raise ValueError("`preferences` reads `chosen` and `rejected`; remove the other fields' names")
        for name in self.keep_fields or ():
            if name.endswith(("input_ids", "labels", "attention_mask", "sequence_id")) or name == "mode":
                raise ValueError(f"`keep_fields` can't have `{name}`, a name that batches use; rename it")
        if self.packing is False and self.packs:
            raise ValueError("`packing_ratio` turns `packing` on; remove one of them")
        return self

    @property
    def packs(self) -> bool:
        return bool(self.packing) or self.packing_ratio not in (None, 1)


class ShardOptions(Strict):
    """Where MDS shards are and how to fetch them."""

    local: str | None = None
    remote: str | None = None
    split: str | None = None
    download_retry: Count | None = None
    download_timeout: Annotated[Number, Field(gt=0)] | None = None
    validate_hash: str | None = None
    keep_zip: bool | None = None


TokenType = Literal["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]


class StreamOptions(FileOptions, ShardOptions):
    """One entry of `dataset.streams`. The reading keys that it leaves out are the dataset's."""

    hf_name: str | None = None
    hf_kwargs: dict[str, Any] | None = None
    text_field: str | None = None
    token_encoding_type: TokenType | None = None

    proportion: NonNegative | None = None
    repeat: NonNegative | None = None
    choose: Annotated[Whole, Field(ge=0)] | None = None

    @model_validator(mode="after")
    def _one_place_and_one_weight(self) -> Self:
        if sum(map(bool, (self.path, self.hf_name, self.local or self.remote))) != 1:
            raise ValueError("a stream needs exactly one of `path`, `hf_name` and `local`/`remote`")
        if sum(weight is not None for weight in (self.proportion, self.repeat, self.choose)) > 1:
            raise ValueError("give only one of `proportion`, `repeat` and `choose`")
        _refuse_keys_for_other_sources(self, [self])
        return self


class PhaseOptions(Strict):
    """One entry of `dataset.phases`."""

    start: TimeWithUnit
    proportions: dict[str, NonNegative]

    @model_validator(mode="after")
    def _has_a_place_and_data(self) -> Self:
        amount, unit = split_time(self.start)
        if unit not in ("dur", "ba", "sp", "tok", "ep") or (unit == "dur" and amount >= 1):
            raise ValueError("`start` must be a place in the run, such as 0.8dur, 9000ba or 5e9tok")
        if not any(self.proportions.values()):
            raise ValueError("at least one of `proportions` must be above zero")
        return self


def _refuse_keys_for_other_sources(
    block: FileOptions, sources: "Sequence[StreamOptions | DatasetOptions]"
) -> None:
    has_files, has_hub = any(each.path for each in sources), any(each.hf_name for each in sources)
    has_shards = any(each.local or each.remote for each in sources)
    applies = {
        **dict.fromkeys((*_MDS_ONLY, "choose"), (has_shards, "MDS shards")),
        "split": (has_hub or has_shards, "`hf_name` and MDS shards"),
        "hf_kwargs": (has_hub, "`hf_name`"),
        **dict.fromkeys(("encoding", "quoted"), (has_files, "`path`")),
    }
    for key, (does_apply, source) in applies.items():
        if block.is_given(key) and not does_apply:
            raise ValueError(f"`{key}` applies only to {source}; remove it")


class DatasetOptions(CachedDataset, ShardOptions):
    """The `dataset` block of `text` and `text_denoising`."""

    hf_name: str | None = None
    hf_kwargs: dict[str, Any] | None = None
    streams: dict[str, StreamOptions] | None = None
    phases: list[PhaseOptions] | None = None
    text_field: str = "text"

    mask_documents: bool = False
    epoch_size: Count | None = None

    token_encoding_type: TokenType = "int64"
    allow_unsafe_types: bool = False
    predownload: object = None
    cache_limit: object = None
    partition_algo: object = None
    num_canonical_nodes: object = None
    shuffle_algo: object = None
    shuffle_block_size: object = None
    sampling_method: object = None
    sampling_granularity: object = None
    batching_method: object = None
    packing_ratio: object = None
    max_leftover_bins_to_keep: object = None

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        sources = [self.path, self.hf_name, self.local or self.remote, self.streams]
        if sum(map(bool, sources)) != 1:
            raise ValueError("give exactly one of `path`, `hf_name`, `local`/`remote` and `streams`")
        streams = self.streams or {}
        _refuse_keys_for_other_sources(self, list(streams.values()) or [self])
        if len({stream.proportion is None for stream in streams.values()}) > 1:
            raise ValueError("give `proportion` to every stream or to none")
        if self.phases and not streams:
            raise ValueError("`phases` change the proportions of `streams`, and there are none")
        for name in (name for phase in self.phases or () for name in phase.proportions):
            if name not in streams:
                raise ValueError(f"`phases` name '{name}', which is no stream.{nearest_hint(name, streams)}")
        return self

    @property
    def holds_out(self) -> bool:
        return any(source.held_out_fraction for source in self.sources().values())

    def sources(self) -> dict[str, "DatasetOptions"]:
        """Each stream as a dataset of its own, by its name. A dataset without streams has the name ''."""
        if not self.streams:
            return {"": self}
        weights, alone = {"proportion", "repeat", "choose"}, {"streams": None, "phases": None}
        given = {
            name: self.streams[name].model_dump(exclude_none=True, exclude=weights)
            for name in sorted(self.streams)
        }
        return {name: self.model_copy(update=keys | alone) for name, keys in given.items()}
