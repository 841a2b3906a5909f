"""The settings of our loaders: `text`, `text_denoising` and `finetuning`."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from foundry_ext.config.datasets import (
    STREAMING_ONLY,
    CachedDataset,
    DatasetOptions,
    FinetuningDataset,
    Strict,
    listed,
)
from foundry_ext.config.values import AnyCase, Count, NonNegative, Number, Whole

_OUR_TARGETS = {"target_prompts": "none", "target_responses": "all"}
_FOUNDRYS_KEYS = {
    *("local", "remote", "streams", "preprocessing_fn", "safe_load", "max_leftover_bins_to_keep"),
    *("pad_to_longest", "replication", "seq_parallel_replication", "auto_packing_replication"),
}
# Foundry has a function of its own for the fields of each of these.
_FOUNDRYS_DATASETS = (
    *("HuggingFaceH4/databricks_dolly_15k", "bigscience/P3", "math-ai/StackMathQA"),
    *("Muennighoff/P3", "Muennighoff/flan"),
)


def _listed_pairs(value: object) -> object:
    is_one_pair = isinstance(value, list | tuple) and value and not isinstance(value[0], list | tuple)
    return [value] if is_one_pair else value


class DenoiserOptions(Strict):
    """The `mixture_of_denoisers` block. `weights` and `prefixes` list span denoisers first."""

    preset: Annotated[Literal["ul2", "t5gemma2"] | None, AnyCase] = None
    span_mean_lengths_and_ratios: Annotated[
        list[tuple[Annotated[Number, Field(ge=1)], Annotated[Number, Field(gt=0, lt=1)]]] | None,
        BeforeValidator(_listed_pairs),
    ] = None
    sequence_mask_ratios: Annotated[
        list[Annotated[Number, Field(gt=0, le=1)]] | None, BeforeValidator(listed)
    ] = None
    weights: Annotated[list[NonNegative] | None, BeforeValidator(listed)] = None
    prefixes: Annotated[list[str | None] | None, BeforeValidator(listed)] = None
    decoder_only_format: bool | None = None
    context_eos: bool | None = None

    # Foundry 0.6
    allow_pad_trimming: bool = False
    prefix_function: object = None
    truncate_raw_tokens_to: Annotated[Count | Literal["min", "max"] | None, AnyCase] = None

    @field_validator("prefix_function")
    @classmethod
    def _only_null(cls, function: object) -> None:
        if function is not None:
            raise ValueError("can only be null, for no prefixes. List your own under `prefixes`")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        lists = (self.span_mean_lengths_and_ratios, self.sequence_mask_ratios)
        if self.preset and self.listed_count:
            raise ValueError("give either `preset` or your own denoisers, not both")
        if not self.preset and not self.listed_count and lists[0] is not None:
            raise ValueError("lists no denoiser: add a span such as [3, 0.15], or use `preset: ul2`")
        count = {"ul2": 7, "t5gemma2": 5}[self.preset] if self.preset else self.listed_count or 1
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


class LoaderOptions(Strict):
    """What all our loaders take."""

    name: str | None = None
    label: str | None = None
    metric_names: list[str] | None = None
    dataset: CachedDataset
    drop_last: bool | None = None
    num_workers: Annotated[Whole, Field(ge=0)] = 0
    pin_memory: bool | None = None
    prefetch_factor: Count | None = None
    persistent_workers: bool = True
    timeout: NonNegative = 0

    def unneeded_settings(self) -> list[tuple[str, str]]:
        """Foundry's keys that are set but have nothing to do here, each with the reason."""
        return []


class FinetuningLoaderOptions(LoaderOptions):
    """The `finetuning` loader."""

    dataset: FinetuningDataset

    def unneeded_settings(self) -> list[tuple[str, str]]:
        reasons = {
            "allow_pad_trimming": "batches keep one shape",
            "packing_ratio": "`packing: true` fills each row with as many examples as fit",
        }
        return [(f"dataset.{key}", reason) for key, reason in reasons.items() if getattr(self.dataset, key)]


class TextLoaderOptions(LoaderOptions):
    """The `text` loader."""

    dataset: DatasetOptions

    def unneeded_settings(self) -> list[tuple[str, str]]:
        reasons = {
            **dict.fromkeys(STREAMING_ONLY, "shards are read once into the token cache and shuffled there"),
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


def _needs_foundry(dataset: Mapping[str, object]) -> bool:
    """Whether a `finetuning` dataset asks for something that only Foundry's loader has."""
    keys = {key for key, value in dataset.items() if value is not None}
    targets = [str(dataset.get(key) or ours).lower() == ours for key, ours in _OUR_TARGETS.items()]
    return bool(keys & _FOUNDRYS_KEYS) or not all(targets) or dataset.get("hf_name") in _FOUNDRYS_DATASETS


def loader_schema(loader: Mapping[str, Any]) -> type[LoaderOptions] | None:
    """The schema of a loader of ours. None for the others, which include Foundry's `text` over MDS shards."""
    if loader.get("name") == "text_denoising":
        return DenoisingLoaderOptions
    dataset = loader.get("dataset")
    given = {key for key, value in dataset.items() if value} if isinstance(dataset, Mapping) else set()
    if loader.get("name") == "finetuning" and isinstance(dataset, Mapping):
        return FinetuningLoaderOptions if "path" in given or not _needs_foundry(dataset) else None
    if loader.get("name") != "text":
        return None
    streams = dataset["streams"] if isinstance(dataset, Mapping) and "streams" in given else {}
    blocks = (
        [each for each in streams.values() if isinstance(each, Mapping)]
        if isinstance(streams, Mapping)
        else []
    )
    # Foundry's streams know none of these.
    ours = {"path", "hf_name", *(("phases", "eval_fraction", "text_field") if streams else ())}
    given |= {key for block in blocks for key in ours if block.get(key)}
    return None if given & {"local", "remote", "streams"} and not given & ours else TextLoaderOptions
