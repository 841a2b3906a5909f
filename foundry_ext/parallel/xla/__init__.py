"""SPMD on XLA: TPUs, and the CPU devices that stand in for them."""

import importlib.util
import os


def has_tpu() -> bool:
    # torch_xla sets this as Composer imports it, if it finds libtpu and a chip.
    is_chosen = os.environ.get("PJRT_DEVICE", "").startswith("TPU")
    return is_chosen and importlib.util.find_spec("torch_xla") is not None
