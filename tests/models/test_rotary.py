import copy

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from foundry_ext.models.rotary import make_rotary_exact
from tests.support.attention import build_model, tiny_hf_config


@pytest.mark.parametrize("family", ["llama", "gemma2", "gemma3_text"])
def test_the_angles_are_transformers_own_without_a_matrix_product(family):
    plain = build_model(tiny_hf_config(family)).model
    exact = copy.deepcopy(plain)
    make_rotary_exact(exact)
    results, flops = [], []
    for model in (plain, copy.deepcopy(exact)):
        with FlopCounterMode(display=False) as counter:
            results.append(model.rotary_emb(torch.zeros(1), torch.arange(130_000, 130_010).view(2, 5)))
        flops.append(counter.get_total_flops())
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert flops[0] > 0 == flops[1]
