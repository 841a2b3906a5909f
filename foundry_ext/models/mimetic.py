"""First values with which a T5 reads its input from the start.

To fill a span, the decoder must find its sentinel in the input, and the encoder must have copied the words
around the sentinel there. Neither helps without the other, so from random values the loss stays long at that
of a model that ignores its input. These values hold a rough form of both. The idea and its name are Trockman
and Kolter's (arXiv 2305.09828).
"""

import re

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.models.t5.modeling_t5 import T5Attention

from foundry_ext.models.weights import InitialWeight, named_generator

_QUERY_GAIN = 2  # over the usual size of a query
_COPY_GAIN = 2  # of a stack's layers together, whose copies add up
_NOISE_VARIANCE = 1 / 8  # of a stack's other outputs of one kind together, over the usual of one
_STEEPEST_SLOPE, _SLOPE_RANGE = 3, 16  # over the heads
_CROSS_QUERY = re.compile(r".*\.EncDecAttention\.q\.weight")
_COPYING_OUTPUT = re.compile(r"(encoder\..*\.Self|.*\.EncDec)Attention\.o\.weight")
_OTHER_OUTPUT = re.compile(r".*\.(SelfAttention\.o|DenseReluDense\.wo)\.weight")


def mimetic(usual: InitialWeight, config: PreTrainedConfig, seed: int) -> InitialWeight:
    """`usual`, but for cross-attention's queries, the layers' outputs, and the position tables."""

    def sibling(name: str, projection: str, shape: torch.Size) -> Tensor:
        # Drawn again, since it may be on another rank or not made yet.
        other = f"{name.rsplit('.', 2)[0]}.{projection}.weight"
        return usual(other, shape, named_generator(seed, other))

    def draw(name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
        depth = config.num_layers if name.startswith("encoder.") else config.num_decoder_layers
        if _CROSS_QUERY.fullmatch(name):  # A token attends to itself in the input.
            return sibling(name, "k", shape) * (_QUERY_GAIN * config.d_kv**-0.5)
        if _COPYING_OUTPUT.fullmatch(name):  # What is attended to arrives nearly unchanged.
            width, inner = shape
            gain = min(_COPY_GAIN / depth, 1) * (width / inner) ** 0.5
            return sibling(name, "v", torch.Size([inner, width])).T.contiguous() * gain
        if _OTHER_OUTPUT.fullmatch(name):  # At the usual size, a deep stack drowns the token in noise.
            return usual(name, shape, generator) * (_NOISE_VARIANCE / depth) ** 0.5
        if name.endswith(".relative_attention_bias.weight"):
            return _prefer_neighbours(config, bidirectional=name.startswith("encoder."))
        return usual(name, shape, generator)

    return draw


def _prefer_neighbours(config: PreTrainedConfig, bidirectional: bool) -> Tensor:
    """A position table under which attention falls as a power of the distance, a lower one for each head."""
    count, reach = config.relative_attention_num_buckets, config.relative_attention_max_distance
    offsets = torch.arange(-reach, reach + 1)
    buckets = T5Attention._relative_position_bucket(offsets, bidirectional, count, reach)
    nearest = torch.zeros(count).scatter_reduce(0, buckets, offsets.abs().float(), "amin", include_self=False)
    slopes = _STEEPEST_SLOPE * _SLOPE_RANGE ** (-torch.arange(config.num_heads) / config.num_heads)
    table = -nearest.log1p().outer(slopes)
    return table - table.mean(0)  # Softmax ignores the mean, but it would inflate RMS-scaled steps.
