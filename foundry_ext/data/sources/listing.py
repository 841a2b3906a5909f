"""Which files `dataset.path` names, and in which order."""

import functools
import glob
import logging
import os
import re
import warnings
from collections.abc import Iterator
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
_NEWER_SUFFIX = re.compile(r"\.(xz|bz2|arrow(\.\w+)?)$", re.IGNORECASE)  # 0.1.0 left these out
_READABLE = ".txt, .md, .jsonl, .json, .csv, .tsv, .parquet and .arrow, plain or as .gz, .zst, .xz or .bz2"
# Matched against a file's path below the folder that was named. Deeper down, a README is likely text.
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e([-_]\w+)?|copying|notice|citation)(\.(md|markdown|txt|rst|cff))?"
    r"|(.*/)?(dataset_infos?|dataset_dict|state|metadata|croissant)\.json"
    r"|(.*/)?cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow",  # `datasets` keeps mapped copies beside the data
    re.IGNORECASE,
)
_EVALUATION_SPLIT = re.compile(r"(?<![a-z])(test|valid|validation|val|dev|eval)(?![a-z])", re.IGNORECASE)
_MOST_NAMED = 4

log = logging.getLogger(__name__)


def suffix_of(location: str) -> str:
    """In lower case, without a dot or a compression's suffix."""
    found = _SUFFIX.search(location[-20:].lower())
    return found[1] if found else ""


def format_of(location: str) -> str | None:
    return _FORMAT_BY_SUFFIX.get(suffix_of(location))


def named(locations: list[str]) -> str:
    more = f" and {len(locations) - _MOST_NAMED:,} more" if len(locations) > _MOST_NAMED else ""
    return ", ".join(map(os.path.basename, locations[:_MOST_NAMED])) + more


def find_files(patterns: list[str], legacy: bool) -> dict[str, File]:
    """Each file once, under its location with links resolved. With `legacy`, those that 0.1.0 read."""
    real_folder = functools.cache(os.path.realpath)
    files: dict[str, File] = {}
    for pattern in patterns:
        if storage.is_remote(pattern):
            objects = {file.location: (file, below) for file, below in _remote_matches(pattern)}
            chosen = _choose(pattern, {location: below for location, (_, below) in objects.items()}, legacy)
            files |= {location: objects[location][0] for location in chosen}
            continue
        for path in _choose(pattern, dict(_local_matches(pattern)), legacy):
            file, (folder, name) = storage.describe(path), os.path.split(path)
            files[os.path.realpath(path) if os.path.islink(path) else f"{real_folder(folder)}/{name}"] = file
    return files


def _choose(pattern: str, found: dict[str, str], legacy: bool) -> list[str]:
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
        if not legacy and _NOT_DATA.fullmatch(found[path]):
            notes.append(path)
        else:
            (readable if format_of(path) and not (legacy and _NEWER_SUFFIX.search(path)) else others).append(
                path
            )
    if not readable:
        seen = f"only files such as {named((others or notes)[:1])}" if paths else "no files"
        raise DataError(f"dataset.path: '{pattern}' has {seen}. The readable kinds are {_READABLE}.")
    if notes:
        log.info(
            "%s: reading %s. Left out, as they are not data: %s.", pattern, named(readable), named(notes)
        )
    if others:
        warnings.warn(
            f"dataset.path: left out {len(others)} file(s) of other kinds, such as {others[0]}. "
            f"The readable kinds are {_READABLE}.",
            stacklevel=2,
        )
    splits = [found[path] for path in readable if _EVALUATION_SPLIT.search(found[path])]
    if 0 < len(splits) < len(readable):
        warnings.warn(
            f"dataset.path: '{pattern}' includes {len(splits)} file(s) named like a test or validation "
            f"split, such as {splits[0]}, and they are read with the rest. To keep them out, name the others "
            "with a glob such as train*.",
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


def _remote_matches(pattern: str) -> Iterator[tuple[File, str]]:
    wanted = pattern.rstrip("/").split("/")
    for file in storage.list_objects(re.split(r"[*?[]", pattern)[0]):
        parts = file.location.split("/")
        depth = _matched_depth(wanted, parts)
        if depth is not None and parts[-1] and not any(part.startswith(".") for part in parts[depth:]):
            yield file, "/".join(parts[depth:]) or ("" if parts[-1] == wanted[-1] else parts[-1])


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
