import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from foundry_ext.models.rotary import make_rotary_exact


class ByMatrixProduct(torch.nn.Module):
    def __init__(self, buffer_name):
        super().__init__()
        self.register_buffer(buffer_name, 0.5 ** torch.arange(4.0))

    def forward(self, positions):
        (frequencies,) = self.buffers()
        return frequencies[None, :, None] @ positions[:, None, :].float()


@pytest.mark.parametrize("buffer_name", ["inv_freq", "full_attention_inv_freq"])
def test_the_angles_are_the_same_without_a_matrix_product(buffer_name):
    plain, exact = ByMatrixProduct(buffer_name), ByMatrixProduct(buffer_name)
    make_rotary_exact(exact)
    results, flops = [], []
    for rotary in (plain, exact):
        with FlopCounterMode(display=False) as counter:
            results.append(rotary(torch.arange(130_000, 130_010).view(2, 5)))
        flops.append(counter.get_total_flops())
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert flops[0] > 0 == flops[1]
