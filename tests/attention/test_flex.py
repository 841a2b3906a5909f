import torch
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from foundry_ext.attention.flex import flex_attention_forward


def test_flex_attention_is_still_compiled_after_many_shapes(monkeypatch):
    """Uncompiled, it would build every score. The real one trains only on a GPU, so another stands in."""

    @torch.compile(backend="eager", dynamic=False)
    def compiled(module, query, key, value, mask):
        return query + value, torch.compiler.is_compiling()

    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS, "flex_attention", compiled)
    for length in range(2, 14):
        states = torch.zeros(3, 1, 1, length, 8)
        assert flex_attention_forward(None, *states, None)[1], length
