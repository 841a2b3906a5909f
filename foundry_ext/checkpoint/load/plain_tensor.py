"""Read one tensor that `torch.save` wrote, without torch's unpickler.

Before torch 2.10 a crafted file can corrupt memory even under `weights_only` (CVE-2026-24747). Here the
pickle can build only numbers, text and containers. The tensor is made afterwards, as a view of the file's
bytes that torch checks against their length.
"""

import io
import pickle
import struct
import zipfile
from typing import Any

import torch

_REBUILDERS = ("_rebuild_tensor_v2", "_rebuild_tensor_v3")
_LOCAL_HEADER = struct.Struct("<26xHH")  # of a zip member: it ends with the lengths of two more fields


class NotATensor(Exception):
    pass


def parse_tensor(saved: io.BytesIO, dtype: torch.dtype) -> torch.Tensor:
    """The tensor in `saved`, whose memory it shares."""
    try:
        with zipfile.ZipFile(saved) as archive:
            members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
            key, offset, shape, strides = _LayoutUnpickler(
                io.BytesIO(archive.read(members["data.pkl"]))
            ).load()
        data, content = members[f"data/{key}"], saved.getbuffer()
        if data.compress_type != zipfile.ZIP_STORED:
            raise ValueError("torch.save compresses nothing")
        start = data.header_offset + _LOCAL_HEADER.size
        start += sum(_LOCAL_HEADER.unpack_from(content, data.header_offset))
        values = torch.frombuffer(content[start : start + data.file_size], dtype=dtype)
        return values.as_strided(shape, strides, offset)
    except Exception as error:  # zipfile, pickle and torch each have several kinds
        raise NotATensor from error


class _LayoutUnpickler(pickle.Unpickler):
    """Yields the name of a tensor's storage, and the tensor's offset, shape and strides in it."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch._utils" and name in _REBUILDERS:
            return lambda *arguments: arguments[:4]
        if (module, name) == ("collections", "OrderedDict"):  # the tensor's hooks, which are none
            return lambda: None
        return None  # The types of the storage and the elements are in the index. None can't be called.

    def persistent_load(self, storage: Any) -> Any:
        return storage[2]
