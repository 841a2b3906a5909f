"""Correct, or report, what Foundry's `finetuning` loader would otherwise get wrong in silence."""

import copy
import itertools
import logging
import os
import warnings
from typing import Any

import datasets
from llmfoundry.data.packing import BinPackCollator

from foundry_ext.data.sources.listing import format_of, suffix_of

_EXAMPLES_TRIED = 2048
_OURS = "Without Foundry's own keys, our loader"

log = logging.getLogger(__name__)


def correct_settings(dataset: dict[str, Any], is_train: bool) -> None:
    file = os.path.expanduser(str(dataset.get("hf_name")))
    if os.path.isfile(file) and (builder := format_of(file)):  # Foundry takes only a folder or a hub name
        split = dataset.setdefault("split", "train").partition("[")[0]
        separator = {"sep": "\t"} if suffix_of(file) == "tsv" else {}
        dataset["hf_name"] = builder
        dataset["hf_kwargs"] = {"data_files": {split: file}, **separator, **(dataset.get("hf_kwargs") or {})}
    if not is_train and dataset.pop("packing_ratio", None):
        dataset.pop("max_leftover_bins_to_keep", None)
        log.info("An evaluation loader doesn't pack: packing_ratio would leave some of its examples out.")


def correct_loader(loader: Any, dataset: dict[str, Any]) -> None:
    """`dataset` is the block that the loader was built from."""
    if not dataset["decoder_only_format"] and dataset.get("allow_pad_trimming"):
        # Foundry trims an encoder's input from the right, whichever side the padding is on.
        collator = loader.collate_fn
        while hasattr(collator, "base_collator"):
            collator = collator.base_collator
        collator.tokenizer = copy.copy(collator.tokenizer)
        collator.tokenizer.padding_side = "right"
    if dataset["decoder_only_format"] and not dataset.get("target_responses"):
        _report_unscored_turns(loader.dataset)
    if packer := find_packer(loader):
        _report_undelivered(loader, packer)


def find_packer(loader: Any) -> BinPackCollator | None:
    collator = getattr(loader, "collate_fn", None)
    while collator is not None and not isinstance(collator, BinPackCollator):
        collator = getattr(collator, "base_collator", None)
    return collator


def _report_unscored_turns(examples: Any) -> None:
    if not isinstance(examples, datasets.Dataset) or "turns" not in examples.column_names:
        return
    tables = examples.with_format("arrow").iter(_EXAMPLES_TRIED)
    if count := sum(
        int((table["turns"].combine_chunks().value_lengths().to_numpy() > 1).sum()) for table in tables
    ):
        warnings.warn(
            f"{count:,} conversations have several assistant turns, and Foundry's loader scores only the "
            "last. Set dataset.target_responses to `all`, or to `last` if you mean that.",
            stacklevel=1,
        )


def _report_undelivered(loader: Any, packer: BinPackCollator) -> None:
    """Packs the first batches with a copy of the collator. A streamed dataset can't be read ahead."""
    finding = "a ratio that is too high leaves examples unread"
    if isinstance(loader.dataset, datasets.Dataset):
        trial, given, delivered = copy.copy(packer), 0, 0
        trial.base_collator, trial._leftover_bins = copy.copy(packer.base_collator), []
        for indices in itertools.islice(loader.batch_sampler, _EXAMPLES_TRIED // loader.batch_size + 1):
            batch = trial([loader.dataset[index] for index in indices])
            given, delivered = given + len(indices), delivered + int((batch["sequence_id"].amax(1) + 1).sum())
        if delivered == given:
            return
        finding = f"the batches made from the first {given:,} examples hold only {delivered:,} of them"
    warnings.warn(
        f"dataset.packing_ratio: {finding}, since those that don't fit wait for room or are dropped. Lower "
        f"the ratio. {_OURS} packs every example.",
        stacklevel=1,
    )
