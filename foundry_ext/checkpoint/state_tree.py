"""A checkpoint's tree of state: stored as JSON, so that reading it runs no code, and pruned by globs."""

import base64
import dataclasses
import datetime
import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from fnmatch import fnmatchcase
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from composer.core import Time

from foundry_ext.checkpoint.live_run import plain_name

TreePath = tuple[str, ...]
# Saved in the tree from release 0.2.0 on, so that a migration can tell which corrections a run has had.
REVISION = 2
_TAG = "$"


class NotPlainData(TypeError):
    """A value that only pickle could store."""


def encode(value: object, path: TreePath, tensors: dict[TreePath, torch.Tensor]) -> Any:
    """JSON for `value`. Its tensors are added to `tensors` and replaced by their keys."""

    def items(values: Iterable[object]) -> list[object]:
        return [encode(item, (*path, str(index)), tensors) for index, item in enumerate(values)]

    if isinstance(value, torch.Tensor):
        tensors[path] = value
        return _tagged("tensor", tensor_key(path))
    if isinstance(value, Enum):
        return encode(value.value, path, tensors)
    if isinstance(value, np.generic):
        return encode(value.item(), path, tensors)
    if isinstance(value, float) and not math.isfinite(value):
        return _tagged("float", repr(value))
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Mapping):
        if all(isinstance(key, str) and key != _TAG for key in value):
            return {key: encode(item, (*path, key), tensors) for key, item in value.items()}
        return _tagged("dict", items(value.items()))
    if isinstance(value, list):
        return items(value)
    if isinstance(value, tuple):
        return _tagged("tuple", items(value))
    if isinstance(value, set | frozenset):
        return _tagged("set", items(value))
    if isinstance(value, deque):
        return _tagged("deque", [items(value), value.maxlen])
    if isinstance(value, bytes):
        return _tagged("bytes", base64.b64encode(value).decode())
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, datetime.timedelta):
        return _tagged("timedelta", value.total_seconds())
    if isinstance(value, Time):
        return _tagged("time", [value.value, value.unit.value])
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return _tagged("array", [encode(value.tolist(), path, tensors), value.dtype.name])
    if type(value).__module__ == "llmfoundry.optim.outlier_detection":  # state of adalr_lion and clip_lion
        return _tagged("outlier_detector", encode(vars(value), path, tensors))
    if isinstance(value, SimpleNamespace):
        return _tagged("record", encode(vars(value), path, tensors))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        # Comes back as a namespace with the same attributes; no class is imported by name.
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return _tagged("record", encode(fields, path, tensors))
    raise NotPlainData(f"{'/'.join(path)} is a {type(value).__name__}")


def decode(value: Any, tensor: Callable[[str], object]) -> Any:
    """The inverse of `encode`; `tensor` turns a key into whatever should stand for that tensor."""
    if isinstance(value, list):
        return [decode(item, tensor) for item in value]
    if not isinstance(value, dict):
        return value
    if _TAG not in value:
        return {key: decode(item, tensor) for key, item in value.items()}
    build = tensor if value[_TAG] == "tensor" else _DECODERS[value[_TAG]]
    return build(decode(value["value"], tensor))


def merge(first: Any, second: Any) -> Any:
    """Join two ranks' encoded trees. They differ where pipeline stages hold different parameters."""
    if not (isinstance(first, dict) and isinstance(second, dict)) or _TAG in first or _TAG in second:
        return first
    added = {key: value for key, value in second.items() if key not in first}
    return {key: merge(value, second.get(key)) for key, value in first.items()} | added


def tensor_key(path: TreePath) -> str:
    return ".".join(path)


def _tagged(kind: str, value: object) -> dict[str, object]:
    return {_TAG: kind, "value": value}


_DECODERS: dict[str, Callable[[Any], object]] = {
    "array": lambda value: np.array(value[0], dtype=value[1]),
    "bytes": base64.b64decode,
    "deque": lambda value: deque(*value),
    "dict": dict,
    "float": float,
    "outlier_detector": lambda value: SimpleNamespace(**value),  # the optimizer makes it a detector again
    "record": lambda value: SimpleNamespace(**value),
    "set": set,
    "time": lambda value: Time(*value),
    "timedelta": lambda value: datetime.timedelta(seconds=value),
    "tuple": tuple,
}


def drop_matching(state: dict[str, Any], globs: Iterable[str]) -> list[str]:
    """Remove from `state` what globs such as `state/optimizers` match. Returns those that match nothing."""
    patterns = {
        glob: plain_name(glob.replace("/model.base_model.model.", "/model.")).rstrip("/") for glob in globs
    }
    matched: set[str] = set()

    def pruned(node: Any, path: TreePath) -> Any:
        if not isinstance(node, dict):
            return node
        kept = {}
        for key, child in node.items():
            here = (*path, str(key))
            hits = {g for g, own in patterns.items() if any(fnmatchcase(s, own) for s in _spellings(here))}
            matched.update(hits)
            child = pruned(child, here)  # A glob that matches only inside a dropped part has still matched.
            if not hits:
                kept[key] = child
        return kept

    if patterns:
        kept = pruned(state, ())
        state.clear()
        state.update(kept)
    return [glob for glob in patterns if glob not in matched]


def is_matched(part: str, globs: Iterable[str]) -> bool:
    """Whether `drop_matching` would remove a part such as `state/callbacks/Counter`."""
    path = tuple(part.split("/")[1:])
    spellings = [each for depth in range(len(path)) for each in _spellings(path[: depth + 1])]
    return any(fnmatchcase(spelling, glob.rstrip("/")) for glob in globs for spelling in spellings)


def _spellings(path: TreePath) -> list[str]:
    """Composer's own paths have `model.` before each parameter's name, and `rng` outside `state`."""
    spellings = ["/".join(("state", *path))]
    if path[0] == "rng":
        spellings.append("/".join(path))
    name_at = {"model": 1, "optimizers": 3}.get(path[0], len(path))
    if name_at < len(path):
        spellings.append("/".join(("state", *path[:name_at], f"model.{path[name_at]}", *path[name_at + 1 :])))
    return spellings
