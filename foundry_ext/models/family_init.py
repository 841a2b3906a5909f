"""transformers' own first values, for the parameters of a family that we don't know."""

import copy
import functools

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from foundry_ext.models.miniature import parameters_on_meta
from foundry_ext.models.structure import matrices_in_blocks
from foundry_ext.models.weights import named_generator


class FamilyInit:
    """Has all but the linear layers' and embeddings' matrices, which are large and plainly normal.

    A norm may start at 0 or at 1, and a recurrent layer's decay rates have a distribution of their own.
    """

    def __init__(self, model: PreTrainedModel, seed: int) -> None:
        self._model_class, self._config = type(model), copy.deepcopy(model.config)
        self._seed = named_generator(seed, "vectors").initial_seed()
        matrices = set(matrices_in_blocks(model))
        self.names: set[str] = set()
        self._places: set[tuple[type, str]] = set()  # a kind of module, and its name for the parameter
        for path, module in model.named_modules():
            for name, parameter in module.named_parameters(recurse=False):
                is_table = name == "weight" and isinstance(module, nn.Linear | nn.Embedding)
                if not parameter.requires_grad or not (is_table or parameter in matrices):
                    self.names.add(f"{path}.{name}".removeprefix("."))
                    self._places.add((type(module), name))

    def value(self, name: str, shape: torch.Size) -> Tensor:
        return self._values[name][: shape[0]].clone() if shape else self._values[name].clone()

    @functools.cached_property
    def _values(self) -> dict[str, Tensor]:
        self._config._attn_implementation = "eager"
        only_these = parameters_on_meta(keep=lambda module, name: (type(module), name) in self._places)
        with torch.random.fork_rng(devices=[]), torch.device("cpu"), only_these:
            torch.default_generator.manual_seed(self._seed)
            named = self._model_class(self._config).named_parameters(remove_duplicate=False)
        return {name: parameter.detach() for name, parameter in named if name in self.names}
