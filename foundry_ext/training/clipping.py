"""Composer's `gradient_clipping`, in a form that is right on every layout."""

from collections.abc import Sequence

from composer.algorithms import GradientClipping
from composer.core import Algorithm
from torch import Tensor, nn

from foundry_ext.errors import ConfigError
from foundry_ext.parallel.runtime import Runtime, Scalar, local_gradients


class Clipping:
    """Clips by norm or value. The stock code sees only one pipeline stage, and fails on mixed meshes.

    Args:
        algorithms: The run's. Those that this doesn't replace are left in `other_algorithms`, for Composer.
        runtime: Scales the gradients.
    """

    def __init__(self, algorithms: Sequence[Algorithm], runtime: Runtime) -> None:
        self._runtime = runtime
        self._stock: GradientClipping | None = None
        self.other_algorithms: list[Algorithm] = []
        for algorithm in algorithms:
            kind = algorithm.clipping_type if isinstance(algorithm, GradientClipping) else None
            if kind in ("norm", "value"):
                self._stock = algorithm
                continue
            if kind is not None and (kind != "adaptive" or runtime.layout.tensor > 1):
                raise ConfigError(
                    f"algorithms.gradient_clipping.clipping_type can't be '{kind}' here. "
                    "Use norm, value, or adaptive without tensor parallelism."
                )
            self.other_algorithms.append(algorithm)

    def apply(self, model: nn.Module, norm: Scalar) -> None:
        if self._stock is None:
            return
        threshold = float(self._stock.clipping_threshold)
        if self._stock.clipping_type == "norm":
            factor = threshold / (norm + 1e-6)
            factor = factor.clamp(max=1.0) if isinstance(factor, Tensor) else min(1.0, factor)
            self._runtime.scale_gradients(model, factor)
        else:
            for gradient in local_gradients(model):
                gradient.clamp_(-threshold, threshold)
