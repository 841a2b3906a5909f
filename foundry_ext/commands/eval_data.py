"""The loader that `foundry-ext eval` scores: the user's data, under the objective that the model learnt."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from foundry_ext.config.loaders import TextLoaderOptions, loader_schema
from foundry_ext.config.overrides import apply_overrides
from foundry_ext.config.problems import Origins, Problems
from foundry_ext.config.sections import LoaderSection
from foundry_ext.config.validation import choices, validate
from foundry_ext.ops.loss.terms import IGNORE_INDEX
from foundry_ext.parallel.runtime import Runtime

Batch = dict[str, Tensor]

_LOADERS = ("text", "text_denoising", "finetuning")
_OBJECTIVE_KEYS = ("text_field", "mask_documents")
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w-]+")


def loader_section(
    data: Sequence[str], overrides: Sequence[str], trained: Mapping[str, Any], is_causal: bool
) -> LoaderSection:
    """`trained` is the run's training loader, or empty. `overrides` have the last word."""
    problems = Problems(Origins())
    given: dict[str, Any] = {"dataset": _source(data)}
    apply_overrides(given, overrides, problems)
    if given.get("name", "text") not in _LOADERS:
        problems.add(("name",), f"eval has no such loader.{choices(given['name'], _LOADERS)}")
    for key in {"drop_last", "label", "metric_names"} & given.keys():
        problems.add((key,), "is for a run's loaders. Leave it out.")
    problems.raise_if_any()

    denoises = not is_causal or trained.get("name") == "text_denoising" or "mixture_of_denoisers" in given
    name = given.get("name") or ("text_denoising" if denoises else "text")
    learnt = _objective(trained) if name == trained.get("name") else {}
    section = LoaderSection({**learnt, **given, "name": name})
    if isinstance(given["dataset"], dict):
        section["dataset"] = learnt.get("dataset", {}) | given["dataset"]
    # Even MDS shards go through our loader: Foundry's would count some rows twice on several ranks.
    section.options = validate(loader_schema(section) or TextLoaderOptions, section, (), problems)
    problems.raise_if_any()
    return section


def _objective(trained: Mapping[str, Any]) -> dict[str, Any]:
    """What of a training loader says how an example is made, and not where its text is."""
    dataset = trained.get("dataset") or {}
    kept = {key: dataset[key] for key in _OBJECTIVE_KEYS if key in dataset}
    if dataset.get("eos_token_id") is not None or dataset.get("bos_token_id") is not None:
        kept["mask_documents"] = True  # as Foundry's `text` loader spells it
    return {key: trained[key] for key in ("mixture_of_denoisers",) if key in trained} | {"dataset": kept}


def _source(data: Sequence[str]) -> dict[str, Any]:
    """The `dataset` key under which training takes this."""
    paths = [os.path.expanduser(each) for each in data]
    if len(paths) != 1:
        return {"path": paths} if paths else {}
    folder = Path(paths[0])
    if (folder / "index.json").is_file() and any(folder.glob("**/*.mds*")):
        return {"local": paths[0]}
    was_saved_by_datasets = any((folder / file).is_file() for file in ("state.json", "dataset_dict.json"))
    if was_saved_by_datasets or (_HUB_NAME.fullmatch(paths[0]) and not folder.parent.exists()):
        return {"hf_name": paths[0]}
    return {"path": paths}


def first_rows(batches: Iterable[Batch], limit: int | None, rows: int, runtime: Runtime) -> Iterator[Batch]:
    """This rank's batches, with no labels on the rows past `limit`. Each rank has `rows` in a batch."""
    if limit is None:
        yield from batches
        return
    starts = range(0, limit, rows * runtime.data_size)
    for start, batch in zip(starts, batches, strict=False):
        batch["labels"][max(limit - start - runtime.data_rank * rows, 0) :] = IGNORE_INDEX
        yield batch
