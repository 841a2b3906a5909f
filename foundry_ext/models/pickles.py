"""Read what `torch.save` wrote, in the zip format or the older one, without running code from it.

Before torch 2.10 a crafted file can corrupt memory even under `weights_only` (CVE-2026-24747). Here the
pickle gets only inert stand-ins for the classes and functions that it names. The values are made
afterwards, and a tensor is a view of the file's bytes that torch checks against their length.
"""

import io
import mmap
import pickle
import struct
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any, ClassVar, NamedTuple, Self, cast

import torch

from foundry_ext.errors import ConfigError

# Makes a value from the arguments that the pickle calls its class with, and the state that it then sets.
Builder = Callable[[tuple, Any], object]

_OLD_FORMAT_MAGIC = 0x1950A86A20F9469CFC6C
_LOCAL_HEADER = struct.Struct("<26xHH")  # of a zip member: it ends with the lengths of two more fields
_ELEMENT_COUNT = struct.Struct("<q")  # before each storage in the older format
_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)} | {
    "torch.DoubleStorage": torch.float64,
    "torch.FloatStorage": torch.float32,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.LongStorage": torch.int64,
    "torch.IntStorage": torch.int32,
    "torch.ShortStorage": torch.int16,
    "torch.CharStorage": torch.int8,
    "torch.ByteStorage": torch.uint8,
    "torch.BoolStorage": torch.bool,
    "torch.ComplexFloatStorage": torch.complex64,
    "torch.ComplexDoubleStorage": torch.complex128,
    "torch.storage.UntypedStorage": torch.uint8,
}


def _tensor(storage: torch.Tensor, offset: int, shape: tuple, strides: tuple) -> torch.Tensor:
    return storage.as_strided(shape, strides, offset)


_BUILDERS: dict[str, Builder] = {
    "torch._utils._rebuild_tensor": lambda args, _: _tensor(*args[:4]),
    "torch._utils._rebuild_tensor_v2": lambda args, _: _tensor(*args[:4]),
    "torch._utils._rebuild_tensor_v3": lambda args, _: _tensor(args[0].view(args[6]), *args[1:4]),
    "torch._utils._rebuild_parameter": lambda args, _: args[0],
    "torch.Size": lambda args, _: torch.Size(*args),
    "collections.OrderedDict": lambda args, _: dict(*args),
    "__builtin__.set": lambda args, _: set(*args),
    "__builtin__.bytes": lambda args, _: b"",  # Protocol 2 spells any others as the next line does.
    "_codecs.encode": lambda args, _: args[0].encode("latin1"),
}


class UnreadablePickle(Exception):
    """The file is damaged, or `torch.save` didn't write it."""


class ForeignObject(UnreadablePickle):
    """The pickle needs a class or a function that isn't known to be harmless. The message is its name."""


def load_pickled(source: Path | io.BytesIO, trust: bool = False, builders: Mapping[str, Builder] = {}) -> Any:
    """The saved value. Its tensors share the source's memory, so only what is used is read from a file.

    Args:
        source: A file, or its content.
        trust: Whether a file that needs more goes to torch's own unpickler, which runs the code it names.
        builders: How to make values of further classes, by their full names.
    """
    known = {**_BUILDERS, **builders}
    try:
        if isinstance(source, Path):
            with source.open("rb") as file:
                content = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
                return _load(file, content, known)
        return _load(source, source.getbuffer(), known)
    except ForeignObject:
        if not trust:
            raise
    except Exception as error:  # zipfile, pickle and torch each have several kinds
        raise UnreadablePickle(f"{type(error).__name__}: {error}") from error
    if isinstance(source, io.BytesIO):
        source.seek(0)
    lazily = isinstance(source, Path) and zipfile.is_zipfile(source)
    return torch.load(source, map_location="cpu", weights_only=False, mmap=lazily)


def load_weights(file: str, trust_pickle: bool) -> dict[str, torch.Tensor]:
    """The tensors of a `.bin` file. `trust_pickle` is the run's `load_trust_pickle`."""
    try:
        content = load_pickled(Path(file), trust_pickle)
    except ForeignObject as name:
        raise ConfigError(needs_trust(file, str(name))) from None
    except UnreadablePickle as error:
        raise ConfigError(f"{file} can't be read as weights ({error}). Fetch it again.") from None
    if not isinstance(content, dict):
        raise ConfigError(f"{file} can't be read as weights: it is no state dict.")
    return {name: value for name, value in content.items() if isinstance(value, torch.Tensor)}


def needs_trust(where: str, what: str) -> str:
    return (
        f"{where} holds a pickled {what}, and unpickling it could run code. "
        "If you trust where it came from, set load_trust_pickle: true."
    )


def _load(file: IO[bytes], content: memoryview, builders: Mapping[str, Builder]) -> object:
    read = _read_zip if content[:2] == b"PK" else _read_old_format
    tree, storages = read(file, content, builders)
    built: dict[int, object] = {}  # by id, so that what the pickle shares is made once

    def build(node: Any) -> object:
        if id(node) not in built:
            built[id(node)] = make(node)
        return built[id(node)]

    def make(node: Any) -> object:
        if isinstance(node, _Storage):
            data = storages[node.key]
            return torch.frombuffer(data, dtype=node.dtype) if len(data) else torch.empty(0, dtype=node.dtype)
        if isinstance(node, _StandIn):
            value = builders[node.name](cast(tuple, build(node.args)), build(node.state))
            return {**cast(dict, value), **cast(dict, build(node.items))} if node.items else value
        if isinstance(node, type) and issubclass(node, _StandIn):
            return _DTYPES.get(node.name, node.name)
        if isinstance(node, dict):
            return {build(key): build(value) for key, value in node.items()}
        if isinstance(node, list | tuple | set | frozenset):
            return type(node)(map(build, node))
        return node

    try:
        return build(tree)
    finally:  # The two functions refer to each other, and would keep the bytes until a garbage collection.
        built.clear()
        storages.clear()


def _read_zip(
    file: IO[bytes], content: memoryview, builders: Mapping[str, Builder]
) -> tuple[object, dict[str, memoryview]]:
    """The unpickled stand-ins, and the bytes of each storage."""
    with zipfile.ZipFile(file) as archive:
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        if "byteorder" in members and archive.read(members["byteorder"]) != b"little":
            raise ValueError("it was saved on a big-endian machine")
        unpickler = _InertUnpickler(io.BytesIO(archive.read(members["data.pkl"])), builders)
        tree, storages = unpickler.load(), {}
        for key in unpickler.dtypes:
            member = members[f"data/{key}"]
            if member.compress_type == zipfile.ZIP_STORED:
                lengths = _LOCAL_HEADER.unpack_from(content, member.header_offset)
                start = member.header_offset + _LOCAL_HEADER.size + sum(lengths)
                storages[key] = content[start : start + member.file_size]
            else:
                storages[key] = memoryview(bytearray(archive.read(member)))
    return tree, storages


def _read_old_format(
    file: IO[bytes], content: memoryview, builders: Mapping[str, Builder]
) -> tuple[object, dict[str, memoryview]]:
    """Before torch 1.6: five pickles in a row, and then each storage."""
    if _InertUnpickler(file, builders).load() != _OLD_FORMAT_MAGIC:
        raise ValueError("torch.save didn't write it")
    for _ in ("protocol", "machine"):
        _InertUnpickler(file, builders).load()
    unpickler = _InertUnpickler(file, builders)
    tree, keys = unpickler.load(), _InertUnpickler(file, builders).load()
    storages, end = {}, file.tell()
    for key in keys:
        [count] = _ELEMENT_COUNT.unpack_from(content, end)
        start = end + _ELEMENT_COUNT.size
        end = start + count * unpickler.dtypes[key].itemsize
        if not start <= end <= len(content):
            raise ValueError("it is cut short")
        storages[key] = content[start:end]
    return tree, storages


class _Storage(NamedTuple):
    key: str
    dtype: torch.dtype


class _StandIn:
    """Records what the pickle does with an object of the class or function `name`."""

    name: ClassVar[str]
    args: tuple
    state: object
    items: dict

    def __new__(cls, *args: object) -> Self:
        self = super().__new__(cls)
        self.args, self.state, self.items = args, None, {}
        return self

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __setitem__(self, key: object, value: object) -> None:
        self.items[key] = value


class _InertUnpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], builders: Mapping[str, Builder]) -> None:
        super().__init__(file, encoding="utf-8")
        self._builders = builders
        self.dtypes: dict[str, torch.dtype] = {}  # of each storage, by its key

    def find_class(self, module: str, name: str) -> type[_StandIn]:
        full_name = f"{module}.{name}"
        if full_name not in self._builders and full_name not in _DTYPES:
            raise ForeignObject(full_name)
        return type(name, (_StandIn,), {"name": full_name})

    def persistent_load(self, record: tuple) -> _Storage:
        _, kind, key, _, _, *view = record
        if any(view):  # from before torch 0.4
            raise ForeignObject("view of a storage")
        self.dtypes[key] = _DTYPES[kind.name]
        return _Storage(key, self.dtypes[key])
