"""Each parameter's first value, as a function of the seed and its name and of nothing else."""

import hashlib
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from foundry_ext.config.model import ModelOptions
from foundry_ext.models.pretrained import PretrainedWeights
from foundry_ext.models.structure import parameter_names

Recipe = Callable[[], Tensor]
Draw = Callable[[str, torch.Size, torch.Generator], Tensor]


def named_generator(seed: int, name: str) -> torch.Generator:
    digest = hashlib.blake2b(f"{seed}/{name}".encode(), digest_size=7).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest, "little"))


def first_values(
    model: PreTrainedModel, options: ModelOptions, draw: Draw, seed: int, original_vocab_size: int
) -> dict[nn.Parameter, Recipe]:
    """A recipe for every parameter: read or drawn at the original vocabulary size, and then grown."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    by_token = {*embedding.parameters(), *head.parameters()}
    names = parameter_names(model)
    shapes = {
        name: torch.Size([original_vocab_size, *parameter.shape[1:]])
        if parameter in by_token
        else parameter.shape
        for parameter, aliases in names.items()
        for name in aliases
    }
    pretrained = PretrainedWeights(options, shapes, model._keys_to_ignore_on_load_unexpected or ())

    def value(aliases: list[str], rows: int | None, padding_row: int | None) -> Tensor:
        name = aliases[0]
        if options.loads_weights:
            tensor = pretrained.read(aliases).float()
        else:
            tensor = draw(name, shapes[name], named_generator(seed, name))
        if rows is not None and rows > len(tensor):
            tensor = _with_more_rows(tensor, rows, named_generator(seed, f"{name}/added"))
        if padding_row is not None and not options.loads_weights:
            tensor[padding_row] = 0
        return tensor

    return {
        parameter: partial(
            value,
            aliases,
            len(parameter) if parameter in by_token else None,
            embedding.padding_idx if parameter is embedding.weight else None,
        )
        for parameter, aliases in names.items()
    }


def _with_more_rows(table: Tensor, rows: int, generator: torch.Generator) -> Tensor:
    # Near the mean row, new tokens take almost no probability from a trained model's old ones.
    noise = torch.randn(rows - len(table), *table.shape[1:], generator=generator)
    return torch.cat([table, table.mean(0) + 0.1 * table.std(0) * noise])
