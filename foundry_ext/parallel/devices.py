"""Composer devices that leave the model where the runtime put it."""

from collections.abc import Callable
from typing import Any

import torch
from composer.devices import Device, DeviceGPU
from torch import nn


class HostDevice(Device):
    """Keeps Composer's counters and metrics on the CPU, wherever the model is.

    On XLA each of those would otherwise cost a device read per step. It is not a `DeviceCPU`,
    because Composer refuses mixed precision on one.
    """

    dist_backend = "gloo"
    name = "cpu"
    _device = torch.device("cpu")

    def __init__(self, place_batch: Callable[[Any], Any] | None = None) -> None:
        self._place_batch = place_batch

    def module_to_device(self, module: nn.Module) -> nn.Module:
        return module

    def tensor_to_device(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.cpu()

    def batch_to_device(self, batch: Any) -> Any:
        return self._place_batch(batch) if self._place_batch else batch

    def optimizer_to_device(self, optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
        return optimizer


class CudaDevice(DeviceGPU):
    """A GPU that moves Composer's metrics but not the model, which may be offloaded on purpose."""

    def module_to_device(self, module: nn.Module) -> nn.Module:
        has_weights = next(module.parameters(), None) is not None
        return module if has_weights else module.to(self._device)

    def optimizer_to_device(self, optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
        return optimizer
