"""Trace a run's programs as a TPU would get them, with the run's own code and no weights."""

import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch_xla
from torch import Tensor, nn
from torch_xla.core.xla_builder import create_placeholder_tensor

from foundry_ext.attention import xla as xla_attention
from foundry_ext.commands.check.plan import Plan
from foundry_ext.config.hardware import Devices
from foundry_ext.parallel.xla.precision import set_matmul_precision
from foundry_ext.parallel.xla.runtime import XlaRuntime
from foundry_ext.parallel.xla.update import step_where
from foundry_ext.training import components
from foundry_ext.training.clipping import Clipping
from foundry_ext.training.planner.model_summary import weightless_model
from foundry_ext.training.resolve import ResolvedRun, resolve_run


@dataclass(frozen=True)
class Program:
    path: Path
    runs_per_step: int
    kernel_flops: Mapping[str, int]
    idle_bytes: int  # a chip's part of the weights, gradients and optimizer state that it doesn't touch
    tracing_seconds: float = 0.0


class _TracingRuntime(XlaRuntime):
    """Lays out tensors that have shapes and no memory, and runs nothing."""

    def __init__(self, run: ResolvedRun) -> None:
        super().__init__(run.config, run.placement)
        set_matmul_precision(self.precision == "fp32", for_tpu=True)
        self.inputs: dict[Tensor, int] = {}  # the id of the placeholder behind each tensor

    def placeholder(self, like: Tensor) -> tuple[Tensor, int]:
        bare = create_placeholder_tensor(like.shape, like.dtype)
        # mark_sharding would move a bare placeholder's data; on a product it only annotates.
        return bare * 1, torch_xla._XLAC._xla_get_tensor_id(bare)

    def materialise(self, model: nn.Module, module: nn.Module) -> None:
        for parameter in module.parameters():
            if parameter not in self.inputs:
                value, self.inputs[parameter] = self.placeholder(parameter)
                torch.utils.swap_tensors(parameter, nn.Parameter(value, parameter.requires_grad))
        for owner in module.modules():
            for name, buffer in owner.named_buffers(recurse=False):
                owner._buffers[name] = buffer.to(self.device)

    def run_traced(self) -> None:
        pass

    @torch.no_grad()
    def new_weights(self, parameters: Iterable[nn.Parameter]) -> list[int]:
        """As an earlier program left them."""
        ids = []
        for parameter in parameters:
            value, placeholder_id = self.placeholder(parameter)
            self._mark(value, self._specs[parameter])
            parameter.copy_(value)
            ids.append(placeholder_id)
        return ids

    def new_gradients(self, parameters: Iterable[nn.Parameter]) -> list[int]:
        ids = []
        for parameter in parameters:
            parameter.grad, placeholder_id = self.placeholder(parameter)
            self._mark(parameter.grad, self._specs[parameter])
            ids.append(placeholder_id)
        return ids

    def new_state(self, optimizer: torch.optim.Optimizer) -> list[int]:
        ids = []
        for state in optimizer.state.values():
            for key, value in _on_device(state):
                state[key], placeholder_id = self.placeholder(value)
                ids.append(placeholder_id)
        self.shard_optimizer_state(optimizer)
        return ids


def trace_programs(plan: Plan, devices: Devices, folder: Path) -> Iterator[Program]:
    """The microbatch, the evaluation and the optimizer."""
    run, summary = resolve_run(plan.config, lambda _: devices), plan.model
    config, placement = run.config, run.placement
    model = weightless_model(run, summary.tokenizer)
    lengths = {"input_ids": summary.input_len, "labels": summary.target_len}
    if config.train_loader.name != "text":
        lengths["attention_mask"] = summary.input_len
    if config.train_loader.dataset.get("mask_documents"):
        lengths["sequence_id"] = summary.input_len
    runtime = _TracingRuntime(run)
    xla_attention.kernels_without_tpu = "trace"
    run.spec.parallelize_fn(model, runtime, config)
    loss_fn, optimizer = run.spec.build_loss_fn(model, config), run.build_optimizer(model)
    runtime.adopt_optimizer(optimizer)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def batch_of(rows: int) -> Any:
        rows *= runtime.layout.data_size
        whole = {name: torch.ones(rows, length, dtype=torch.int64) for name, length in lengths.items()}
        return runtime.composer_device.batch_to_device(whole)

    def write(name: str, results: list[Tensor], donors: Iterable[int]) -> tuple[Path, dict[str, int]]:
        path, given_up = folder / f"{name}.pb", set(donors)
        path.write_bytes(torch_xla._XLAC._get_xla_tensors_hlo_proto(results))
        ids, _ = torch_xla._XLAC._get_tensors_xla_device_data_node(results)
        path.with_suffix(".donors").write_text(
            json.dumps([i for i, each in enumerate(ids) if each in given_up])
        )
        flops = dict(xla_attention.traced_flops)
        xla_attention.traced_flops.clear()
        return path, flops

    with torch.no_grad(), runtime.autocast():
        outputs = model.eval().eval_forward(batch_of(placement.eval_batch_size))
    evaluation = write("evaluation", _tensors(outputs, scalars_only=isinstance(outputs, Mapping)), [])

    # Of several microbatches all but the first add to the gradients, which takes more memory.
    donors = runtime.new_gradients(trained) if placement.microbatches > 1 else []
    batch = batch_of(placement.microbatch_size)

    def forward_backward() -> list[Tensor]:
        with runtime.autocast():
            loss = loss_fn(outputs := model.train()(batch), batch)
        total = loss["total"] if isinstance(loss, Mapping) else loss
        (total.mean() * runtime.scalar(0.5)).backward()
        return [*_tensors(outputs, scalars_only=True), total]

    scalars = forward_backward()
    gradients = {parameter: parameter.grad for parameter in trained if parameter.grad is not None}
    microbatch, trained = write("microbatch", [*scalars, *gradients.values()], donors), list(gradients)

    def before_microbatch() -> None:
        optimizer.zero_grad(set_to_none=True)
        runtime.new_weights(model.parameters())
        runtime.new_gradients(trained if placement.microbatches > 1 else [])

    microbatch_seconds = _steady_seconds(
        before_microbatch, lambda: [*forward_backward(), *(each.grad for each in trained)]
    )
    xla_attention.traced_flops.clear()

    # The optimizer's program starts from new inputs, or it would include the passes.
    def before_update() -> list[int]:
        return runtime.new_state(optimizer) + runtime.new_gradients(trained) + runtime.new_weights(trained)

    def on_device_state() -> list[Tensor]:
        return [value for each in optimizer.state.values() for _, value in _on_device(each)]

    def take_step() -> list[Tensor]:
        norm = runtime.gradient_norm(model)
        clipping.apply(model, norm)
        step_where(norm < runtime.scalar(2.0), optimizer)
        return [norm, *trained, *on_device_state()]

    clipping = Clipping(components.build_all("algorithm", config.algorithms), runtime)
    runtime.new_gradients(trained)
    optimizer.step()  # makes its state
    donors = before_update()
    update = write("optimizer", take_step(), donors)
    update_seconds = _steady_seconds(before_update, take_step)

    trained_bytes, moments = (sum(map(_bytes_on_a_chip, part)) for part in (trained, on_device_state()))
    frozen = sum(map(_bytes_on_a_chip, model.parameters())) - trained_bytes
    yield Program(microbatch[0], placement.microbatches, microbatch[1], moments, microbatch_seconds)
    yield Program(update[0], 1, update[1], frozen, update_seconds)
    yield Program(evaluation[0], 0, evaluation[1], moments + trained_bytes)


def _steady_seconds(prepare: Callable[[], object], trace: Callable[[], list[Any]]) -> float:
    """The CPU time to trace and hash a program that isn't new, as in every step but the first."""
    seconds = []
    for _ in range(3):
        prepare()
        start = time.process_time()
        torch_xla._XLAC._get_graph_hash(trace())
        seconds.append(time.process_time() - start)
    return min(seconds)


def _on_device(state: Mapping[str, Any]) -> list[tuple[str, Tensor]]:
    return [(k, v) for k, v in state.items() if isinstance(v, Tensor) and v.device.type == "xla"]


def _tensors(outputs: Any, scalars_only: bool) -> list[Tensor]:
    values = outputs.values() if isinstance(outputs, Mapping) else [outputs]
    return [value for value in values if isinstance(value, Tensor) and not (scalars_only and value.ndim)]


def _bytes_on_a_chip(tensor: Tensor) -> int:
    sharding = torch_xla._XLAC._get_xla_sharding_spec(tensor)  # such as {devices=[4,1,2]0,1,...}
    tiles = sharding.partition("[")[2].partition("]")[0].split(",")[: tensor.ndim] if "[" in sharding else []
    size = tensor.numel() * tensor.element_size()
    for count in tiles:
        size //= int(count)
    return size
