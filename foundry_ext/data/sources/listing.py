"""Which files `dataset.path` names, and in which order."""

import functools
import glob
import logging
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from foundry_ext import storage
from foundry_ext.errors import DataError, nearest_hint
from foundry_ext.storage import File

_FORMAT_BY_SUFFIX = {
    **dict.fromkeys(("txt", "text", "md", "markdown"), "text"),
    **dict.fromkeys(("jsonl", "ndjson", "json"), "json"),
    **dict.fromkeys(("csv", "tsv"), "csv"),
    "parquet": "parquet",
    "arrow": "arrow",
}
_SUFFIX = re.compile(r"\.([a-z]+?)(\.gz|\.gzip|\.zst|\.zstd|\.xz|\.bz2)?$")
_READABLE = ".txt, .md, .jsonl, .json, .csv, .tsv, .parquet and .arrow, plain or as .gz, .zst, .xz or .bz2"
# Matched against a file's path below the folder that was named. Deeper down, a README is likely text.
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e([-_]\w+)?|copying|notice|citation)(\.(md|markdown|txt|rst|cff))?"
    r"|(.*/)?(dataset_infos?|dataset_dict|state|metadata|croissant)\.json"
    r"|(.*/)?cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow",  # `datasets` keeps mapped copies beside the data
    re.IGNORECASE,
)
_SPLIT_WORDS = "(test|testing|valid|validation|val|dev|devtest|eval|evaluation|h[eo]ld[-_]?out)(set|data)?"
_EVALUATION_SPLIT = re.compile(rf"(?<![a-z])({_SPLIT_WORDS})(?![a-z])", re.IGNORECASE)
_ONLY_A_SPLIT = re.compile(rf"({_SPLIT_WORDS})[-_\d]*[./]", re.IGNORECASE)
_TRAINING_SPLIT = re.compile(r"(?<![a-z])train(ing)?(set|data)?(?![a-z])", re.IGNORECASE)
_WILDCARD = re.compile(r"[*?[]")
_MOST_NAMED = 4

log = logging.getLogger(__name__)


def suffix_of(location: str) -> str:
    """In lower case, without a dot or a compression's suffix."""
    found = _SUFFIX.search(location[-20:].lower())
    return found[1] if found else ""


def format_of(location: str) -> str | None:
    return _FORMAT_BY_SUFFIX.get(suffix_of(location))


def named(locations: Sequence[str]) -> str:
    more = f" and {len(locations) - _MOST_NAMED:,} more" if len(locations) > _MOST_NAMED else ""
    return ", ".join(map(os.path.basename, locations[:_MOST_NAMED])) + more


def find_files(patterns: list[str]) -> tuple[dict[str, File], list[str]]:
    """Each file once, by its location with links resolved, and the evaluation splits that are left out."""
    real_folder = functools.cache(os.path.realpath)
    files: dict[str, File] = {}
    splits: list[str] = []
    for pattern in patterns:
        if storage.is_remote(pattern):
            objects = {file.location: file for file in storage.list_objects(_WILDCARD.split(pattern)[0])}
            paths = _data_files(pattern, dict(_remote_matches(pattern, list(objects))))
        else:
            objects, paths = {}, _data_files(pattern, dict(_local_matches(pattern)))
        left_out = _evaluation_splits(pattern, paths)
        splits += sorted(left_out)
        for path in paths:
            if path in left_out:
                continue
            if objects:
                files[path] = objects[path]
            elif os.path.islink(path):
                files[os.path.realpath(path)] = storage.describe(path)
            else:
                folder, name = os.path.split(path)
                files[f"{real_folder(folder)}/{name}"] = storage.describe(path)
    read = {file.location for file in files.values()}
    return files, [path for path in splits if path not in read]


def _evaluation_splits(pattern: str, paths: list[str]) -> set[str]:
    """Those named like one below where the pattern points, unless it gives nothing else."""
    root = os.path.expanduser(pattern)
    if not os.path.lexists(root) and _WILDCARD.search(root):
        root = os.path.dirname(_WILDCARD.split(root)[0])
    skipped = len(Path(root).parts)
    names = {path: "/".join(Path(path).parts[skipped:]) for path in paths if _EVALUATION_SPLIT.search(path)}
    has_training_split = bool(names) and any(
        _TRAINING_SPLIT.search("/".join(Path(path).parts[skipped:])) for path in paths
    )
    splits = set()
    for path, name in names.items():
        # Among books and articles, a title such as the-acid-test.txt is no split.
        may_be_a_title = format_of(path) == "text" and not has_training_split
        if _ONLY_A_SPLIT.match(name) if may_be_a_title else _EVALUATION_SPLIT.search(name):
            splits.add(path)
    return splits if len(splits) < len(paths) else set()


def _data_files(pattern: str, found: dict[str, str]) -> list[str]:
    """`found` has each file's path below the folder that matched, which is empty if it was named itself."""
    # Sorted, because the order of a listing differs between file systems.
    paths = sorted(found, key=lambda path: (path.casefold(), path))
    if shard := next((path for path in paths if ".mds" in path and ".mds" in Path(path).suffixes), None):
        key = "remote" if storage.is_remote(shard) else "local"
        raise DataError(
            f"dataset.path: {os.path.dirname(shard)} holds MDS shards. Name it with dataset.{key} instead."
        )
    readable, notes, others = list[str](), list[str](), list[str]()
    for path in paths:
        if _NOT_DATA.fullmatch(found[path]):
            notes.append(path)
        elif format_of(path):
            readable.append(path)
        else:
            others.append(path)
    if not readable:
        seen = f"only files such as {named((others or notes)[:1])}" if paths else "no files"
        raise DataError(f"dataset.path: '{pattern}' has {seen}. The readable kinds are {_READABLE}.")
    if notes:
        log.info("%s: left out, as they are not data: %s.", pattern, named(notes))
    if others:
        warnings.warn(
            f"dataset.path: left out {len(others)} file(s) of other kinds, such as {others[0]}. "
            f"The readable kinds are {_READABLE}.",
            stacklevel=2,
        )
    return readable


def _local_matches(pattern: str) -> Iterator[tuple[str, str]]:
    expanded = os.path.expanduser(pattern)
    matches = [expanded] if os.path.lexists(expanded) else glob.glob(expanded, recursive=True)
    if not matches:
        parent = Path(expanded).parent
        hint = nearest_hint(Path(expanded).name, os.listdir(parent)) if parent.is_dir() else ""
        raise DataError(f"dataset.path: nothing matches '{pattern}' (looked from {os.getcwd()}).{hint}")
    for match in matches:
        path, name = str(Path(match)), os.path.basename(match)
        if os.path.isdir(path):
            prefix = "" if path == "." else os.path.join(path, "")
            yield from ((prefix + below, below) for below in _walk(path, "", frozenset()))
        else:
            yield path, "" if name == os.path.basename(expanded) else name


def _walk(folder: str, below: str, ancestors: frozenset[str]) -> Iterator[str]:
    """The files under `folder` that aren't hidden. Links are followed, unless they form a loop."""
    if (target := os.path.realpath(folder)) in ancestors:
        return
    for entry in list(os.scandir(folder)):
        if entry.name.startswith("."):
            continue
        if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
            yield from _walk(entry.path, f"{below}{entry.name}/", ancestors | {target})
        else:
            yield below + entry.name


def _remote_matches(pattern: str, locations: list[str]) -> Iterator[tuple[str, str]]:
    wanted = pattern.rstrip("/").split("/")
    for location in locations:
        parts = location.split("/")
        depth = _matched_depth(wanted, parts)
        if depth is not None and parts[-1] and not any(part.startswith(".") for part in parts[depth:]):
            yield location, "/".join(parts[depth:]) or ("" if parts[-1] == wanted[-1] else parts[-1])


def _matched_depth(wanted: list[str], parts: list[str], depth: int = 0) -> int | None:
    """How many of a key's parts a glob matches, as it would a file's or a folder's path."""
    if not wanted:
        return depth
    if wanted[0] == "**" and (found := _matched_depth(wanted[1:], parts, depth)) is not None:
        return found
    if depth == len(parts) or (parts[depth].startswith(".") and not wanted[0].startswith(".")):
        return None
    if wanted[0] == "**":
        return _matched_depth(wanted, parts, depth + 1)
    return _matched_depth(wanted[1:], parts, depth + 1) if fnmatchcase(parts[depth], wanted[0]) else None
