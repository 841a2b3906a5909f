"""Measure one rank's memory on several layouts, on CPUs. README.md in this folder has the results."""

import argparse
import contextlib
import logging
import multiprocessing
import os
import socket
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from foundry_ext.config import RunConfig, parse_config
from foundry_ext.config.placement import place_run
from foundry_ext.models.weights import weightless
from foundry_ext.ops.cpu import tuned_cpu
from foundry_ext.parallel.start import find_devices, start_runtime
from foundry_ext.training.specs import get_train_spec

LAYOUTS = [
    ("shard", 1, "meta"),
    ("shard", 2, "meta"),
    ("shard", 4, "meta"),
    ("shard", 8, "meta"),
    ("shard", 4, "mixed"),
    ("shard", 4, "cpu"),
    ("tensor", 4, "meta"),
    ("pipeline", 4, "meta"),
]
COLUMNS = ("Parameters", "Gradients", "Optimizer", "Peak while loading")
LENGTH = 8  # Short rows, since activations aren't what is measured.


class OneRow:
    """A step of one microbatch."""

    def __init__(self, model: Any) -> None:
        tokens = torch.arange(LENGTH).unsqueeze(0)
        self.model, self.batches = model, [{"input_ids": tokens, "labels": tokens}]

    def place(self, index: int) -> Any:
        return self.batches[index]

    def forward(self, index: int, call: Any) -> Any:
        return call(self.place(index))

    def score(self, index: int, outputs: Any) -> Tensor:
        return outputs["loss"]

    def backward(self, call: Any) -> None:
        call()

    def run(self, index: int) -> None:
        self.score(index, self.forward(index, self.model)).backward()


def stored_bytes(tensors: Iterable[Any]) -> int:
    """Whole storages, so that a shard that is only a view of a larger tensor counts in full."""
    parts = [t.to_local() if isinstance(t, DTensor) else t for t in tensors if isinstance(t, Tensor)]
    return sum(
        {part.untyped_storage().data_ptr(): part.untyped_storage().nbytes() for part in parts}.values()
    )


def process_bytes(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


@tuned_cpu()  # as in a run
def measure(config: RunConfig, environment: dict[str, str], results: Any) -> None:
    os.environ.update(environment)
    torch.set_num_threads(1)
    runtime, spec = (
        start_runtime(config, place_run(config, find_devices(config))),
        get_train_spec(config.model["name"]),
    )
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = process_bytes("VmRSS")
    with weightless() if config.model["init_device"] == "mixed" else contextlib.nullcontext():
        model = spec.cls(**config.model)
    if runtime.layout.pipeline > 1:
        spec.pipelining_fn(model, runtime, config)
    spec.parallelize_fn(model, runtime, config)
    peak = process_bytes("VmHWM") - before

    optimizer = spec.build_optimizers_fn(model, config.optimizer)
    runtime.adopt_optimizer(optimizer)
    runtime.forward_backward(model, OneRow(model))
    optimizer.step()
    parameters = list(model.parameters())
    state = [value for values in optimizer.state.values() for value in values.values()]
    results.put([*map(stored_bytes, (parameters, [p.grad for p in parameters], state)), peak])
    runtime.sum_over_data([0])  # No rank leaves while another still needs it.


def largest_of_any_rank(config: RunConfig, world_size: int) -> list[int]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {"WORLD_SIZE": world_size, "LOCAL_WORLD_SIZE": world_size, "NODE_RANK": 0, "MASTER_PORT": port}
    shared |= {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    context = multiprocessing.get_context("fork")
    results, ranks = context.SimpleQueue(), []
    for rank in range(world_size):
        environment = {key: str(value) for key, value in {**shared, "RANK": rank, "LOCAL_RANK": rank}.items()}
        ranks.append(context.Process(target=measure, args=(config, environment, results)))
        ranks[-1].start()
    for process in ranks:
        process.join()
    if any(process.exitcode for process in ranks):
        raise SystemExit("A rank failed; its error is above.")
    return [max(column) for column in zip(*(results.get() for _ in ranks), strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="hf_t5")
    parser.add_argument("--flavor", default="v1_1-base")
    args = parser.parse_args()
    logging.getLogger("composer").setLevel(logging.ERROR)  # Each rank would miss a tokenizer.
    print(f"| Layout | `init_device` | {' | '.join(COLUMNS)} |\n|---|---|{'--:|' * len(COLUMNS)}")
    for axis, size, init_device in LAYOUTS:
        config = parse_config(
            {
                "model": {"name": args.model, "flavor": args.flavor, "init_device": init_device},
                "tokenizer": {"name": "unused"},
                "train_loader": {"name": "text", "dataset": {"path": "builtin:python-docs"}},
                "optimizer": {"name": "decoupled_adamw", "lr": 1e-4},
                "scheduler": {"name": "constant_with_warmup", "t_warmup": "0ba"},
                "max_seq_len": LENGTH,
                "max_duration": "1ba",
                "global_train_batch_size": size,
                "device": "cpu",
                "parallelism": {axis: size},
            }
        )
        megabytes = " | ".join(f"{count / 1e6:,.0f}" for count in largest_of_any_rank(config, size))
        print(f"| `{axis}: {size}` | `{init_device}` | {megabytes} |", flush=True)


if __name__ == "__main__":
    main()
