"""What the stub GPU counted."""

import re
from collections import Counter
from dataclasses import dataclass, field

_ATTENTION_KERNELS = {
    "triton": r"^flash_(forward|\w+_gradients?)$",
    "flash": r"flash_(fwd|bwd)",
    "cudnn": r"^cudnn_attention$",
    "efficient": r"fmha_cutlass",
    "flex": r"^triton_tem",
    "unfused": r"(?i)softmax",
}


@dataclass
class Counts:
    kernels: Counter = field(default_factory=Counter)  # launches by name
    flops: Counter = field(default_factory=Counter)  # of cuBLAS, by type; attention kernels aren't included
    events: Counter = field(default_factory=Counter)  # syncs, uploads, downloads, copies, pinned bytes
    collectives: Counter = field(default_factory=Counter)  # calls by operation
    traffic: Counter = field(default_factory=Counter)  # bytes by (operation, dtype)
    peak_bytes: int = 0
    microbatch: int = 0

    @property
    def launches(self):
        return self.kernels.total()

    @property
    def attention(self):
        """The kinds of attention kernel that ran."""
        patterns = _ATTENTION_KERNELS.items()
        return {kind for kind, pattern in patterns if any(re.search(pattern, name) for name in self.kernels)}
