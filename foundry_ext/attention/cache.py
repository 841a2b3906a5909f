"""The key-value cache that Gemma 2 and 3 generate with."""

import torch
from torch import Tensor
from transformers import HybridCache
from transformers.generation.configuration_utils import NEED_SETUP_CACHE_CLASSES_MAPPING


class ExactHybridCache(HybridCache):
    """transformers 4.51 slides the window a token early, and then attends to a key of zeros.

    That affects every text that outgrows the window, and the last token of any other that reaches its limit.
    """

    def _sliding_update(
        self,
        positions: Tensor,
        layer: int,
        new_keys: Tensor,
        new_values: Tensor,
        keys: Tensor,
        values: Tensor,
        window: int,
    ) -> tuple[Tensor, Tensor]:
        if len(positions) > window:
            return super()._sliding_update(positions, layer, new_keys, new_values, keys, values, window)
        order = (torch.arange(window, device=keys.device) + (positions[-1] >= window)) % window
        slots = positions.clamp(max=window - 1)
        return self._static_update(
            slots, layer, new_keys, new_values, keys[:, :, order], values[:, :, order], window
        )


def use_exact_cache() -> None:
    NEED_SETUP_CACHE_CLASSES_MAPPING["hybrid"] = ExactHybridCache
