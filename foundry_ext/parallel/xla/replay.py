"""Trace a program once, and run it again on other inputs without the Python that made it.

torch_xla runs a compiled graph by its hash, as it does for Dynamo. It leaves the rest to the caller: finding
the inputs, advancing the seeds, donating buffers, and noticing that the graph no longer fits.
"""

import logging
import operator
import pickle
import random
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TypeVar, cast

import numpy as np
import torch
import torch_xla
import torch_xla.core.xla_model as xm
from torch import Tensor, nn
from torch.utils import _pytree
from torch_xla import _XLAC
from torch_xla.debug import metrics
from torch_xla.utils.buffer_donor_context import alias_with_buffer_donor_config

from foundry_ext.attention.xla import device_reads
from foundry_ext.parallel.replay_safety import why_model_is_traced

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_MOST_RECORDINGS = 64
_MOST_DRAWS = 2**16  # of random tensors, in one program


class _CannotReplay(Exception):
    """Its text completes "The microbatch ..."."""


@dataclass
class _Recording:
    graph: bytes  # its hash
    # What the graph takes, in order: the place of one of the caller's inputs, or a constant.
    sources: list[int | Tensor]
    seeds: dict[int, int]  # by place in `sources`, how many draws lie between the program's seed and this one
    changed: list[int]  # the inputs that the graph's first outputs replace
    structure: _pytree.TreeSpec  # of the result, which its other outputs make up
    attributes: list[object]  # of the model's modules, when it was traced


class Recordings:
    """The programs of one model.

    Args:
        model: A recording holds for as long as the attributes of its modules stay the same.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._recordings: dict[Hashable, _Recording] = {}
        self._has_given_up = False
        self._said: set[str] = set()

    def run(
        self, name: str, function: Callable[[], Result], arguments: object, held: list[Tensor], key: Hashable
    ) -> Result:
        """What `function()` gives, from a recording if there is one that fits.

        Args:
            name: Of the program, for messages.
            function: Returns a tree of tensors.
            arguments: A tree of the tensors that it reads, and that are new at each call.
            held: The tensors that last from call to call, which it may change in place.
            key: All else that it depends on, apart from the attributes of the model's modules.
        """
        leaves, structure = _pytree.tree_flatten(arguments)
        if self._has_given_up:
            return _launched(function())
        if not all(isinstance(leaf, Tensor) and leaf.device.type == "xla" for leaf in leaves):
            self._say(f"The {name} is traced anew for batches that hold more than tensors.")
            return _launched(function())
        with xm.fork_rng():
            torch_xla.sync()  # Every input needs data, and nothing pending may read a buffer that is donated.
        inputs = [*held, *leaves]
        shapes = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        key = (name, key, str(structure), shapes, tuple(_XLAC._get_xla_sharding_specs(inputs)))
        recording = self._recordings.get(key)
        if recording is not None and _are_same(recording.attributes, self._attributes()):
            try:
                return cast(Result, _replay(recording, inputs))
            except RuntimeError as error:
                if "Failed to get computation by hash" not in str(error):  # evicted from the cache
                    raise
        if reason := why_model_is_traced(self._model):
            self._say(f"The {name} is traced anew: {reason}.")
            return _launched(function())
        return self._record(name, function, inputs, key)

    def _record(
        self, name: str, function: Callable[[], Result], inputs: list[Tensor], key: Hashable
    ) -> Result:
        xm.wait_device_ops()
        handles, seed = _XLAC._get_tensors_handle(inputs), xm.get_rng_state()
        attributes, reads, host_random = self._attributes(), _device_reads(), _host_random_state()
        result = function()
        try:
            if _device_reads() != reads:
                raise _CannotReplay("reads a tensor on the host")
            if _host_random_state() != host_random:
                raise _CannotReplay("draws random numbers on the host")
            if not _are_same(attributes, self._attributes()):
                raise _CannotReplay("sets an attribute of a module")
            recording, originals = self._compile(name, result, inputs, handles, seed)
        except _CannotReplay as reason:
            # Nothing is lost, since what was traced can still run as usual.
            self._has_given_up = True
            self._say(f"From here on every step is traced anew, since the {name} {reason}.")
            return _launched(result)
        self._recordings[key] = recording
        if len(self._recordings) > _MOST_RECORDINGS:
            del self._recordings[next(iter(self._recordings))]
        _XLAC._clear_pending_irs(str(torch_xla.device()))  # or the next sync would run it all again
        for place, original in originals.items():
            inputs[place].data = original
        xm.set_rng_state(seed)
        return cast(Result, _replay(recording, inputs))

    def _compile(
        self, name: str, result: object, inputs: list[Tensor], handles: list[int], seed: int
    ) -> tuple[_Recording, dict[int, Tensor]]:
        """The recording of what was just traced, and by their place the old values of what it changes."""
        places = {handle: place for place, handle in enumerate(handles)}
        is_pending = _XLAC._check_tensor_need_materialization(inputs)
        changed = [place for place, pending in enumerate(is_pending) if pending]
        kept = [place for place, pending in enumerate(is_pending) if not pending]
        kept_handles = _XLAC._get_tensors_handle([inputs[place] for place in kept])
        if len(places) < len(inputs) or kept_handles != [handles[place] for place in kept]:
            raise _CannotReplay("has inputs that share their memory")

        leaves, structure = _pytree.tree_flatten(result)
        if not all(isinstance(leaf, Tensor) and leaf.device.type == "xla" for leaf in leaves):
            raise _CannotReplay("has a result on the host")
        outputs = _distinct([*(inputs[place] for place in changed), *leaves])
        ids, data = _XLAC._get_tensors_xla_device_data_node(outputs)
        found = [places.get(handle) for handle in _XLAC._get_tensors_handle(data)]
        sources = [value if place is None else place for place, value in zip(found, data, strict=True)]
        # Recomputation sets the seed back, so a graph may take several.
        seeds = {
            index: _draws_between(seed, int(data[index].cpu()))
            for index, place in enumerate(found)
            if place is None and ids[index] == _XLAC._get_seed_info_id()
        }
        originals = {place: data[index] for index, place in enumerate(found) if place in set(changed)}
        for original in originals.values():
            _XLAC._set_buffer_donation(original, True)
        with alias_with_buffer_donor_config():
            _XLAC._get_graph_hash(outputs)  # This moves shardings to shared nodes, and so changes the hash.
            graph = _XLAC._get_graph_hash(outputs)
            if all(graph != other.graph for other in self._recordings.values()):
                log.info("Compiling the %s.", name)
            _XLAC._xla_warm_up_cache(outputs, [])
        return _Recording(graph, sources, seeds, changed, structure, self._attributes()), originals

    def _attributes(self) -> list[object]:
        """A module's mode, its rate of dropout, its hooks and the like: Python reads them as it traces."""
        values: list[object] = []
        for module in _modules_of(self._model):
            values += vars(module).values()
            values += module._modules.values()
            values += module._parameters.values()
            values += module._buffers.values()
            values += module._forward_pre_hooks.values()
            values += module._forward_hooks.values()
            values += module._backward_hooks.values()
        return values

    def _say(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log.info(message)


def _launched(result: Result) -> Result:
    torch_xla.sync()
    return result


def _modules_of(model: nn.Module) -> list[nn.Module]:
    """`modules()` makes every name and passes it up through generators, which would be much of a replay."""
    modules = [model]
    for module in modules:
        modules += [child for child in module._modules.values() if child is not None]
    return modules


def tensors_of(model: nn.Module) -> list[Tensor]:
    """Its parameters and buffers, each once."""
    tensors: list[Tensor | None] = []
    for module in _modules_of(model):
        tensors += module._parameters.values()
        tensors += module._buffers.values()
    return list({id(tensor): tensor for tensor in tensors if tensor is not None}.values())


def _replay(recording: _Recording, inputs: list[Tensor]) -> object:
    given = [inputs[source] if isinstance(source, int) else source for source in recording.sources]
    if recording.seeds:
        chain = [xm.get_rng_state()]
        for _ in range(max(recording.seeds.values())):
            chain.append(_next_seed(chain[-1]))
        seeds = np.array([chain[draws] for draws in recording.seeds.values()], np.uint64).view(np.int64)
        for index, seed in zip(recording.seeds, place_scalars(torch.from_numpy(seeds)), strict=True):
            given[index] = seed
    outputs = _XLAC._run_cached_graph(recording.graph, given)
    for place, output in zip(recording.changed, outputs, strict=False):
        inputs[place].data = output  # After `_replace_xla_tensor`, a new view would show the old values.
    return _pytree.tree_unflatten(outputs[len(recording.changed) :], recording.structure)


def place_scalars(values: Tensor) -> list[Tensor]:
    """Each as an input of the graph. Sent with `to`, a 0 or a 1 would be compiled in as a constant."""
    return _XLAC._xla_tensors_from_aten(values.unbind(), [str(torch_xla.device())] * len(values))


def _distinct(tensors: list[Tensor]) -> list[Tensor]:
    """A graph has no output for a tensor that already has data, and only one for a tensor given twice."""
    outputs, seen = [], set()
    for tensor, is_pending in zip(tensors, _XLAC._check_tensor_need_materialization(tensors), strict=True):
        number = _XLAC._xla_get_tensor_id(tensor)
        outputs.append(tensor if is_pending and number not in seen else tensor.detach() * 1)
        seen.add(number)
    return outputs


def _next_seed(seed: int) -> int:
    """torch_xla's seed after one random operation."""
    return (214013 * seed + 2531011) % 2**64


def _draws_between(seed: int, later: int) -> int:
    for draws in range(_MOST_DRAWS):
        if seed == later % 2**64:
            return draws
        seed = _next_seed(seed)
    raise _CannotReplay("sets a seed of its own")


def _are_same(before: Sequence[object], after: Sequence[object]) -> bool:
    return len(before) == len(after) and all(map(operator.is_, before, after))


def _device_reads() -> tuple[int, int | None]:
    return device_reads(), metrics.counter_value("MarkStep")


def _host_random_state() -> bytes:
    return pickle.dumps((torch.get_rng_state().numpy(), random.getstate(), np.random.get_state()))
