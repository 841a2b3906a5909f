"""`precision: fp32` on a TPU, whose matrix unit rounds operands to bf16 unless a matmul asks for more."""

import warnings

import torch
import torch_xla

_overrides: list[torch.library.Library] = []  # Each one holds for as long as it is referred to.


def set_matmul_precision(is_fp32: bool, for_tpu: bool) -> None:
    """For all that this process traces from now on."""
    torch_xla._XLAC._xla_set_mat_mul_precision("highest" if is_fp32 else "default")
    _overrides.clear()
    # torch_xla's einsum ignores that setting, and torch's own is made of matmuls. CPU devices never round,
    # so they keep the former, and check in fp32 the program that a TPU runs in bf16.
    if is_fp32 and for_tpu:
        _overrides.append(torch.library.Library("aten", "IMPL"))
        with warnings.catch_warnings(action="ignore"):  # that a kernel is replaced
            _overrides[0].impl("einsum", torch.ops.aten.einsum.default.decompose, "AutogradXLA")
