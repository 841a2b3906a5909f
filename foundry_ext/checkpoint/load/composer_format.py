"""Open checkpoints in Composer's own format, as one file or sharded."""

import datetime
import io
import re
import tarfile
from pathlib import Path
from typing import Any

import numpy as np
from composer.core import Time, Timestamp, TimeUnit
from composer.utils import get_compressor, is_compressed_pt
from torch.distributed.checkpoint._traverse import set_element
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorStorageMetadata

from foundry_ext.checkpoint.live_run import ADDED, plain_name
from foundry_ext.checkpoint.load.reader import SavedState, TensorFiles
from foundry_ext.checkpoint.storage.manifest import DamagedCheckpoint
from foundry_ext.checkpoint.storage.stores import Store
from foundry_ext.errors import CheckpointError
from foundry_ext.models.pickles import Builder, ForeignObject, UnreadablePickle, load_pickled, needs_trust


def _array(arguments: tuple, state: tuple) -> np.ndarray:
    _, shape, dtype, is_fortran, content = state
    return np.frombuffer(content, dtype).reshape(shape, order="F" if is_fortran else "C").copy()


# Plain values that Composer's checkpoints hold beside tensors.
_BUILDERS: dict[str, Builder] = {
    "datetime.timedelta": lambda arguments, _: datetime.timedelta(*arguments),
    "torch.torch_version.TorchVersion": lambda arguments, _: str(*arguments),
    "composer.core.time.TimeUnit": lambda arguments, _: TimeUnit(*arguments),
    "composer.core.time.Time": lambda _, state: Time(state["_value"], state["_unit"]),
    "composer.core.time.Timestamp": lambda _, state: Timestamp(**{k.lstrip("_"): state[k] for k in state}),
    "numpy.dtype": lambda arguments, state: np.dtype(str(arguments[0])).newbyteorder(state[1]),
    "numpy.ndarray": _array,
    "numpy._core.multiarray._reconstruct": _array,
    "numpy.core.multiarray._reconstruct": _array,  # its name in numpy 1
}
_DAMAGE = (UnreadablePickle, RuntimeError, EOFError, OSError, LookupError, ValueError, tarfile.TarError)


def open_composer(store: Store, trust_pickle: bool) -> SavedState:
    """The checkpoint that is the root of `store`."""
    uri = store.real_uri()  # The target of a link tells by its name whether it is compressed.
    try:
        if store.is_file():
            content = load_pickled(_unpacked(store.fetch(""), uri), trust_pickle, _BUILDERS)
        else:
            content = _read_sharded(store, trust_pickle)
    except ForeignObject as name:
        raise CheckpointError(needs_trust(uri, str(name))) from None
    except CheckpointError:
        raise
    except _DAMAGE as error:
        raise DamagedCheckpoint(f"{uri} is truncated, or is not a checkpoint ({error})") from error
    return _renamed(content, uri)


def _read_sharded(store: Store, trust_pickle: bool) -> dict[str, Any]:
    files = TensorFiles(store.uri(), lambda name: store.fetch(name).open("rb"), trust_pickle)
    content: dict[str, Any] = {}
    for key, path in (files.metadata.planner_data or {}).items():
        if path[0] == "state" and path[1] not in ("integrations", "metadata"):
            if isinstance(files.metadata.state_dict_metadata[key], TensorStorageMetadata):
                value: object = files.tensor(key)
            else:
                value = load_pickled(files.stored(MetadataIndex(key)), trust_pickle, _BUILDERS)
            set_element(content, path, value)
    return content


def _unpacked(path: Path, uri: str) -> Path | io.BytesIO:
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


def _renamed(content: Any, uri: str) -> SavedState:
    state = content.get("state") if isinstance(content, dict) else None
    if not isinstance(state, dict) or not isinstance(state.get("model"), dict):
        raise CheckpointError(
            f"{uri} is not a Composer checkpoint: it has no state/model. "
            "For weights in transformers' format, use model.pretrained_model_name_or_path."
        )
    # Composer's HuggingFaceModel keeps the transformers model under `model`.
    prefix = "model." if all(key.startswith("model.") for key in state["model"]) else ""
    is_wrapper = "huggingface" in state.get("integrations", ())

    def name(key: Any) -> str:
        if not isinstance(key, str):
            raise CheckpointError(
                f"{uri} is from a Composer that numbered the optimizer's parameters instead of naming them. "
                "Load and save it once with Composer 0.32."
            )
        if is_wrapper:
            return plain_name(key.removeprefix("model.") if key.startswith("model.") else ADDED + key)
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
