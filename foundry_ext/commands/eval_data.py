"""The loader that `foundry-ext eval` scores: the user's data, under the objective that the model learnt."""

import os
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from torch import Tensor

from foundry_ext.config.datasets import PYTHON_DOCS, FileOptions, FinetuningDataset
from foundry_ext.config.interpolation import walk
from foundry_ext.config.keys import Block
from foundry_ext.config.loaders import TextLoaderOptions, loader_schema
from foundry_ext.config.overrides import apply_overrides
from foundry_ext.config.problems import Origins, Problems
from foundry_ext.config.sections import LoaderSection
from foundry_ext.config.validation import choices, validate
from foundry_ext.data.finetuning.records import ExampleFields, Pair, paths_in
from foundry_ext.data.sources.documents import Record, TextField
from foundry_ext.data.sources.files import FileSource
from foundry_ext.data.sources.listing import find_files
from foundry_ext.errors import DataError
from foundry_ext.ops.loss.terms import IGNORE_INDEX
from foundry_ext.parallel.runtime import Runtime

Batch = dict[str, Tensor]

# Each loader, and the keys of a run's own that say how it makes an example.
_LOADERS = {
    "text": ("mask_documents",),
    "text_denoising": ("mixture_of_denoisers",),
    "finetuning": ("chat_template_kwargs", "keep_fields", "preferences"),
}
_PAIR_FIELDS = ("prompt_field", "response_field", "messages_field")
_SOURCE_KEYS = {"path", "hf_name", "local", "remote", "data_files", "data_dir"}
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w-]+")


def loader_section(
    data: Sequence[str], overrides: Sequence[str], trained: Block, is_causal: bool
) -> LoaderSection:
    """`trained` is the run's training loader, or empty. `overrides` have the last word."""
    problems = Problems(Origins())
    given: Block = {"dataset": _source(data)}
    apply_overrides(given, overrides, problems)
    if given.get("name", "text") not in _LOADERS:
        problems.add(("name",), f"eval has no such loader.{choices(given['name'], _LOADERS)}")
    if not isinstance(dataset := given["dataset"], dict):
        problems.add(("dataset",), "is a block of keys. Give the data with --data.")
    for key in {"drop_last", "label", "metric_names"} & given.keys():
        problems.add((key,), "is for a run's loaders. Leave it out.")
    problems.raise_if_any()

    trained_keys = _flat_keys(trained)
    is_named = dataset.keys() & {"text_field", *_PAIR_FIELDS}
    fields = dataset if is_named else _fields_in(dataset, trained_keys, trained.get("name") == "finetuning")
    denoises = not is_causal or trained.get("name") == "text_denoising" or "mixture_of_denoisers" in given
    text_loader = "text_denoising" if denoises else "text"
    name = given.get("name") or ("finetuning" if fields.keys() & _PAIR_FIELDS else text_loader)

    section = LoaderSection(given | {"name": name})
    kept = {key: trained_keys[key] for key in _LOADERS[name] if key in trained_keys}
    if mixture := kept.pop("mixture_of_denoisers", None):
        section.setdefault("mixture_of_denoisers", mixture)
    own_fields = _PAIR_FIELDS if name == "finetuning" else ("text_field",)
    section["dataset"] = kept | {key: fields[key] for key in own_fields if fields.get(key)} | dataset
    if name == "finetuning" and loader_schema(section) is None:
        section["dataset"] = dataset  # It is for Foundry's loader, which checks its own keys.
        return section
    # Text in MDS shards goes through our loader too: Foundry's cuts documents short.
    section.options = validate(loader_schema(section) or TextLoaderOptions, section, (), problems)
    problems.raise_if_any()
    # Training leaves a folder's evaluation splits out, so only its training text would be scored.
    paths = section.options.dataset.path if section.options else None
    if paths and paths != [PYTHON_DOCS] and not dataset.get("eval_fraction"):
        _, splits = find_files(paths)
        if splits:
            raise DataError(f"The data holds several splits. Name one, as in --data {splits[0]}")
    return section


def sources_of(section: LoaderSection) -> list[str]:
    """The paths, URLs and hub names that the loader reads."""
    texts = ((key, value) for key, value in walk(section["dataset"]) if isinstance(value, str))
    return [text for key, text in texts if _SOURCE_KEYS.intersection(key)]


def trained_on_pairs(trained: Block) -> bool:
    """Whether a run's loader is known to have read prompts and responses, and so no chat template."""
    dataset = trained.get("dataset") or {}
    if trained.get("name") != "finetuning":
        return False
    keys = {key: dataset.get(key) for key in (*_PAIR_FIELDS, "encoding", "quoted")}
    try:
        options = FinetuningDataset.model_validate(
            {"path": dataset.get("path") or dataset.get("hf_name"), **keys}
        )
        fields = ExampleFields(options, has_template=True)
        with warnings.catch_warnings(action="ignore"):
            source = FileSource(options.path or [], fields, options.encoding, options.quoted)
            first = next(source.documents(lambda _: None), None)
        return first is not None and isinstance(first.examples[0], Pair)
    except (DataError, ValidationError):  # its files have moved, or are on the hub
        return bool(keys["prompt_field"] or keys["response_field"])


def _flat_keys(trained: Block) -> Block:
    """A training loader's keys and its dataset's together."""
    dataset = trained.get("dataset") or {}
    # Foundry's `text` loader masks documents when it is given their separator.
    separated = any(dataset.get(key) is not None for key in ("eos_token_id", "bos_token_id"))
    return {**trained, "mask_documents": separated, **dataset}


def _fields_in(dataset: Block, trained_keys: Block, was_tuned: bool) -> Block:
    """The keys that name the data's fields: the run's own where they are there, and else the usual ones."""
    text = {"text_field": trained_keys.get("text_field")}
    pair = {key: trained_keys.get(key) for key in _PAIR_FIELDS}
    if not dataset.get("path"):
        return pair if was_tuned else text
    if not (names := _first_records_fields(dataset["path"], dataset)):
        return {}
    candidates = (
        pair,
        text,
        {"messages_field": "messages"},
        {"messages_field": "conversations"},
        {"prompt_field": "instruction", "response_field": "output"},
        {"prompt_field": "prompt", "response_field": "response"},
        {"prompt_field": "prompt", "response_field": "completion"},
        {"prompt_field": "chosen", "response_field": "rejected"},
        {"text_field": "text"},
    )
    for fields in candidates:
        wanted = [
            path.strip().casefold() for field in fields.values() if field for path in paths_in(str(field))
        ]
        if wanted and all(path in names or path.partition(".")[0] in names for path in wanted):
            # The usual names are left unset, so that the loader also reads files that mix the kinds.
            return fields if fields in (pair, text) else dict.fromkeys(fields)
    raise DataError(
        f"The data's fields are {', '.join(repr(name[:40]) for name in names[:8])}. Name the text with "
        "dataset.text_field=NAME, or a pair with dataset.prompt_field=NAME dataset.response_field=NAME."
    )


class _FieldNames(TextField):
    """Reads a record's field names in place of its text."""

    def __init__(self) -> None:
        super().__init__("text")
        self.likely_names = ["text", "prompt", "messages", "conversations", "instruction"]

    def columns(self, names: list[str], place: str) -> list[str]:
        return names

    def documents(self, records: Iterable[Record], where: str) -> Iterator[Any]:
        return (list(record) if isinstance(record, dict) else None for _, record in records)


def _first_records_fields(path: Any, dataset: Block) -> list[str]:
    """The fields of the first record in lower case, or none for plain text."""
    try:
        files = FileOptions(path=path, encoding=dataset.get("encoding"), quoted=dataset.get("quoted"))
    except ValidationError:  # the loader reports it
        return []
    if files.path in (None, [PYTHON_DOCS]):
        return []
    with warnings.catch_warnings(action="ignore"):  # the loader gives them again
        source = FileSource(files.path or [], _FieldNames(), files.encoding, files.quoted)
        first = next(source.documents(lambda _: None), None)
    return [name.strip().casefold() for name in first] if isinstance(first, list) else []


def _source(data: Sequence[str]) -> Block:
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


def without_padding(batch: Batch, is_causal: bool) -> Batch:
    """Without the columns at the end that only pad. Pairs are often far shorter than their rows."""
    if "attention_mask" not in batch:
        return batch
    width = int(batch["attention_mask"].any(0).nonzero().max()) + 1
    cut = [name for name in batch if batch[name].ndim > 1] if is_causal else ["input_ids", "attention_mask"]
    return batch | {name: batch[name][:, :width].contiguous() for name in cut}
