"""Open checkpoints in Composer's own format, as one file or sharded."""

import datetime
import io
import pickle
import re
import tarfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from composer.core import Time, Timestamp, TimeUnit
from composer.utils import get_compressor, is_compressed_pt
from torch.distributed.checkpoint._traverse import set_element
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.torch_version import TorchVersion

from foundry_ext.checkpoint.live_run import plain_name
from foundry_ext.checkpoint.load.reader import SavedState, StoredTensor, TensorFiles, needs_trust
from foundry_ext.checkpoint.storage.manifest import DamagedCheckpoint
from foundry_ext.errors import CheckpointError
from foundry_ext.models.pickles import warn_if_unpickler_is_unsafe

# Plain values that every Composer checkpoint has. Building them has no effect but the value.
_rebuild_array = np.empty(0).__reduce__()[0]
_HARMLESS: list[Any] = [
    datetime.timedelta,
    TorchVersion,
    Time,
    TimeUnit,
    Timestamp,
    np.ndarray,
    np.dtype,
    np.dtypes.UInt32DType,
    _rebuild_array,
    (_rebuild_array, "numpy.core.multiarray._reconstruct"),  # its name in numpy 1
]


def open_file(path: Path, uri: str, trust_pickle: bool) -> SavedState:
    try:
        content = _load(_unpacked(path, uri), uri, trust_pickle)
    except (RuntimeError, EOFError, OSError, KeyError, IndexError, ValueError, tarfile.TarError) as error:
        raise DamagedCheckpoint(f"{uri} is truncated, or is not a checkpoint ({error})") from error
    return _renamed(content, uri)


def open_sharded(fetch: Callable[[str], Path], uri: str, trust_pickle: bool) -> SavedState:
    files = TensorFiles(uri, fetch, trust_pickle)
    content: dict[str, Any] = {}
    for key, path in (files.metadata.planner_data or {}).items():
        if path[0] == "state" and path[1] not in ("integrations", "metadata"):
            if isinstance(files.metadata.state_dict_metadata[key], TensorStorageMetadata):
                value = StoredTensor(files, key)
            else:
                value = _load(io.BytesIO(files.read_bytes(key)), uri, trust_pickle)
            set_element(content, path, value)
    return _renamed(content, uri)


def _unpacked(path: Path, uri: str) -> Path | IO[bytes]:
    name = uri.rpartition("/")[2]
    if re.search(r"\.(tgz|tar(\.\w+)?)$", name):
        with tarfile.open(path) as archive:  # read, never extracted
            for member in archive:
                if member.isfile() and Path(member.name).name == "composer_states.pt":
                    return io.BytesIO(archive.extractfile(member).read())  # type: ignore[union-attr]
        raise KeyError("it has no composer_states.pt")
    if is_compressed_pt(name):
        with get_compressor(name).decompress(str(path)) as stream:
            return io.BytesIO(stream.read())
    return path


def _load(source: Path | IO[bytes], uri: str, trust_pickle: bool) -> Any:
    if not trust_pickle:
        warn_if_unpickler_is_unsafe(uri)
    lazily = isinstance(source, Path) and zipfile.is_zipfile(source)  # so each rank reads only its shards
    try:
        with torch.serialization.safe_globals(_HARMLESS):
            return torch.load(source, map_location="cpu", weights_only=not trust_pickle, mmap=lazily or None)
    except pickle.UnpicklingError as error:
        if named := re.search(r"GLOBAL (\S+)|but got <class '(\S+)'>", str(error)):
            raise needs_trust(uri, named[1] or named[2]) from None
        raise DamagedCheckpoint(
            f"{uri} is not a checkpoint that can be read safely. If it is one, and you trust where it came "
            "from, set load_trust_pickle: true"
        ) from error


def _renamed(content: Any, uri: str) -> SavedState:
    state = content.get("state") if isinstance(content, dict) else None
    if not isinstance(state, dict) or not isinstance(state.get("model"), dict):
        raise CheckpointError(
            f"{uri} is not a Composer checkpoint: it has no state/model. "
            "For weights in transformers' format, use model.pretrained_model_name_or_path."
        )
    # Composer's HuggingFaceModel keeps the transformers model under `model`.
    prefix = "model." if all(key.startswith("model.") for key in state["model"]) else ""

    def name(key: Any) -> str:
        if not isinstance(key, str):
            raise CheckpointError(
                f"{uri} is from a Composer that numbered the optimizer's parameters instead of naming them. "
                "Load and save it once with Composer 0.32."
            )
        return plain_name(key.removeprefix(prefix))

    state["model"] = {name(key): value for key, value in state["model"].items() if hasattr(value, "shape")}
    for optimizer in state.get("optimizers", {}).values():
        optimizer["state"] = {name(key): slots for key, slots in optimizer.get("state", {}).items()}
        groups = [
            {**group, "params": list(map(name, group["params"]))} for group in optimizer["param_groups"]
        ]
        optimizer["param_groups"] = {group["params"][0]: group for group in groups if group["params"]}
    state["algorithms"] = dict(state.get("algorithms") or {})
    state["rng"] = {}  # Not needed: every step seeds its generators from its number.
    return SavedState(uri, state)
