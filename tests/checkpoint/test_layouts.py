"""A run moves between XLA, one CPU and each kind of parallelism, and stays on the plain run's curve."""

import importlib.util
import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint import FileSystemReader

from foundry_ext import train
from foundry_ext.checkpoint.checkpointer import Checkpointer
from foundry_ext.checkpoint.export.hf_folder import export
from tests.support.checkpoints import exit_codes, saved_tensors
from tests.support.processes import run_ranks
from tests.support.runs import step_metrics, tiny_config

pytestmark = pytest.mark.slow

XLA = {"CPU_NUM_DEVICES": "4"}
# Beside a torch that has no torch_xla, the moves between the other layouts are still tested.
ENDS = "xla" if importlib.util.find_spec("torch_xla") else "cpu"
LAYOUTS = {"cpu": {}, "shard": {"shard": 2}, "tensor": {"tensor": 2}, "pipeline": {"pipeline": 2}}
# Adafactor's state is not shaped like its parameter, and Llama's head is tied.
OPTIMIZERS = {"t5": "adafactor", "llama": "decoupled_adamw"}


def config(family, root, name, steps, **changes):
    settings = {
        "run_dir": str(root / family / name),
        "max_duration": f"{steps}ba",
        "optimizer": {"name": OPTIMIZERS[family], "lr": 0.01},
        "scheduler": {"name": "linear_decay_with_warmup", "t_warmup": "1ba", "t_max": "8ba"},
        "train_loader__dataset__epoch_size": 40,
    }
    return tiny_config(family, root, **settings, **changes)


def xla_facts(each):
    """Whether loaded moments are sharded like their weights, and what checkpointing costs the device."""
    import torch_xla
    from torch_xla.debug import metrics

    def count(name):
        return (metrics.metric_data(name) or [0])[0]

    trainer, spec = train(each), torch_xla._XLAC._get_xla_sharding_spec
    pairs = [
        (spec(own["exp_avg"]), spec(weight)) for weight, own in trainer.state.optimizers[0].state.items()
    ]
    checkpoints = next(callback for callback in trainer.state.callbacks if isinstance(callback, Checkpointer))
    metrics.clear_all()
    checkpoints.batch_checkpoint(trainer.state, trainer.logger)
    reads_in_a_step = count("TransferFromDeviceTime")
    checkpoints.snapshots.take(trainer.state)
    return {
        "sharded": all(moment == weight for moment, weight in pairs) and "devices" in str(pairs),
        "reads in a step": reads_in_a_step,
        "a save reads": count("TransferFromDeviceTime") > 0,
        "compilations in a save": count("CompileTime"),
    }


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Steps 1-3 on four XLA devices, 4-5 on each of LAYOUTS, then 6-7 on XLA again."""
    root = tmp_path_factory.mktemp("layouts")
    run_ranks(exit_codes, 1, [config(family, root, "xla", 3, device=ENDS) for family in OPTIMIZERS], env=XLA)
    on_two_ranks = []
    for family in OPTIMIZERS:
        train(config(family, root, "plain", 7))
        for name, layout in LAYOUTS.items():
            shutil.copytree(root / family / "xla", root / family / name, symlinks=True)
            exporter = {"save_folder": str(root / family / name), "save_interval": "1dur"}
            each = config(family, root, name, 5, parallelism=layout, callbacks={"hf_checkpointer": exporter})
            on_two_ranks.append(each) if layout else train(each)
    run_ranks(exit_codes, 2, on_two_ranks)
    for family in OPTIMIZERS:
        for name in LAYOUTS:
            shutil.copytree(root / family / name / "hf", root / family / name / "hf5")
    back = [config(family, root, name, 7, device=ENDS) for family in OPTIMIZERS for name in LAYOUTS]
    run_ranks(exit_codes, 1, back, env=XLA)
    return root


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("family", OPTIMIZERS)
def test_the_curve_continues(root, family, layout):
    moved, plain = root / family / layout, root / family / "plain"
    assert step_metrics(moved, "step") == [1, 2, 3, 4, 5, 6, 7]
    assert step_metrics(moved, "lr") == step_metrics(plain, "lr")
    for key in ("loss", "grad_norm"):
        assert step_metrics(moved, key) == pytest.approx(step_metrics(plain, key), rel=0, abs=1e-4)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("family", OPTIMIZERS)
def test_every_layout_saves_and_exports_the_same_model(root, family, layout, tmp_path):
    run = root / family / layout
    [checkpoint] = (run / "checkpoints").glob("*-ba5")
    assert saved_tensors(checkpoint).keys() == saved_tensors(root / family / "plain").keys()
    exported = load_file(export(checkpoint, tmp_path / "out") / "model.safetensors")
    for other in (run / "hf5", run / "huggingface/ba5"):
        torch.testing.assert_close(load_file(other / "model.safetensors"), exported, rtol=0, atol=0)
    from_xla = load_file(export(run, tmp_path / "last") / "model.safetensors")
    torch.testing.assert_close(load_file(run / "hf/model.safetensors"), from_xla, rtol=0, atol=0)


@pytest.mark.xla
def test_xla_saves_shards_and_shards_what_it_loads(root):
    index = FileSystemReader(root / "llama/xla/checkpoints/latest").read_metadata().state_dict_metadata
    (stored,) = [each for key, each in index.items() if key.endswith("layers.0.mlp.up_proj.weight")]
    assert len(stored.chunks) == 4
    finished = config("llama", root, "plain", 7, device="xla")  # loads, and takes no step
    [facts] = run_ranks(xla_facts, 1, finished, env=XLA)
    assert facts == {"sharded": True, "reads in a step": 0, "a save reads": True, "compilations in a save": 0}
