"""Inside the stub's process: makes up what the host reads back, and counts what a run does."""

import contextlib
import ctypes
import itertools
import os
import re
import warnings
from pathlib import Path
from unittest.mock import patch

import torch
import torch._inductor.config
import torch.distributed as dist
from composer import Trainer
from torch._inductor.runtime.hints import HeuristicType
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.testing._internal.distributed import fake_pg  # noqa: F401  (registers the backend)
from torch.utils._pytree import tree_leaves
from triton._C.libtriton import llvm
from triton.backends import backends

from tests.support.stub_gpu.report import Counts

driver = ctypes.CDLL(None)
_counts = Counts()


def take_counts():
    """What has happened since the last call."""
    global _counts
    counts, _counts = _counts, Counts()
    driver.stub_take_counts.restype = ctypes.c_char_p
    for line in driver.stub_take_counts().decode().splitlines():
        key, amount = line.rsplit("\t", 1)
        kind, _, name = key.partition(" ")
        table = {"kernel": counts.kernels, "flops": counts.flops}.get(kind)
        (counts.events if table is None else table)[key if table is None else name] = int(float(amount))
    counts.peak_bytes = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return counts


def make_up_values(card):
    torch.cuda.init()
    torch.utils._triton.has_triton.cache_clear()  # It was asked while the GPUs were hidden.
    torch._inductor.config.joint_graph_constant_folding = False  # It would read its constants as zeros.
    torch.testing.assert_close = lambda *args, **kwargs: None  # the kernels' trials
    warnings.filterwarnings("error", ".*(failed its trial|without Triton)")
    torch.amp.GradScaler.get_scale = lambda self: 65536.0 if self.is_enabled() else 1.0
    nonzero = torch.Tensor.nonzero

    def every_position(tensor):
        found = nonzero(tensor)
        return torch.arange(tensor.numel(), device=tensor.device)[:, None] if tensor.is_cuda else found

    torch.Tensor.nonzero = every_position
    # Composer's asks the device whether any rank has run out of batches.
    Trainer._iter_dataloader = lambda self, mode: itertools.islice(
        self.state.dataloader, int(self.state.dataloader_len)
    )
    cache = Path(os.environ["TRITON_LIBCUDA_PATH"])
    os.environ["TRITON_CACHE_DIR"] = str(cache / f"triton-{card.assembles}")
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache / f"inductor-{card.sm}-{card.assembles}")
    _count_inductors_loops_unbuilt()
    if not card.assembles:
        _stop_triton_once_memory_is_laid_out()
    if card.ranks > 1:
        _join_fake_group(card.ranks)


def _count_inductors_loops_unbuilt():
    """Building its element-wise kernels and reductions takes minutes, and changes no count."""
    precompile, run = CachingAutotuner.precompile, CachingAutotuner.run

    def is_loop(kernel):
        return kernel.heuristic_type not in (HeuristicType.TEMPLATE, HeuristicType.USER_AUTOTUNE)

    def launch(kernel, *args, **kwargs):
        return (
            driver.stub_launch(kernel.fn.__name__.encode())
            if is_loop(kernel)
            else run(kernel, *args, **kwargs)
        )

    CachingAutotuner.precompile = lambda kernel, *a, **k: (
        None if is_loop(kernel) else precompile(kernel, *a, **k)
    )
    CachingAutotuner.run = launch


def _stop_triton_once_memory_is_laid_out():
    """A kernel that needs too much shared memory is still refused."""

    def make_ptx(self, source, metadata, *args):
        metadata["name"] = re.search(r"define (?:ptx_kernel )?void @(\w+)", source)[1]
        return ""

    backend = backends["nvidia"].compiler
    backend.make_ptx, backend.make_cubin = make_ptx, lambda *args: b"none"
    llvm.optimize_module = lambda *args: None


def _join_fake_group(ranks):
    from foundry_ext.parallel.devices import CudaDevice
    from foundry_ext.parallel.ranks import Ranks

    os.environ.update(WORLD_SIZE=str(ranks), RANK="0", LOCAL_RANK="0", LOCAL_WORLD_SIZE="8", NODE_RANK="0")
    CudaDevice.dist_backend = "fake"
    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=ranks)
    dist.distributed_c10d._set_pg_timeout = lambda *args: None
    start_ranks = Ranks.__init__
    Ranks.__init__ = lambda self, alone=False, **options: start_ranks(self, alone=True, **options)

    def watched(name, call):
        def watch(*args, **kwargs):
            tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
            assert all(tensor.is_cuda for tensor in tensors), f"NCCL's {name} was given a CPU tensor"
            if dist.get_world_size(kwargs.get("group")) == 1:
                assert kwargs.get("op") != dist.ReduceOp.AVG, "NCCL would drop the tail"
            largest = max(tensors, key=lambda tensor: tensor.nbytes)
            _counts.collectives[name] += 1
            _counts.traffic[name, str(largest.dtype).removeprefix("torch.")] += largest.nbytes
            return call(*args, **kwargs)

        return watch

    for name in ("all_reduce", "broadcast", "all_gather", "all_gather_into_tensor", "reduce_scatter_tensor"):
        setattr(dist, name, watched(name, getattr(dist, name)))


@contextlib.contextmanager
def counting_steps():
    """Gives a list that gains each training step's counts. No weights are drawn, and none exported."""
    from foundry_ext.training import fit
    from foundry_ext.training.trainer import RuntimeTrainer

    steps, train_batch = [], RuntimeTrainer._train_batch

    def counted(trainer, *args):
        take_counts()
        train_batch(trainer, *args)
        steps.append(take_counts())
        steps[-1].microbatch = trainer.state.device_train_microbatch_size

    with (
        patch.object(RuntimeTrainer, "_train_batch", counted),
        patch.object(fit, "_write_results", lambda *args: None),
        patch.object(torch.Tensor, "normal_", lambda tensor, **options: tensor),
    ):
        yield steps


def count_run(config):
    """Train, and return the counts of the last step."""
    from foundry_ext import train

    with counting_steps() as steps:
        train(config)
    return steps[-1]
