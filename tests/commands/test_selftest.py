"""`foundry-ext selftest` passes here, and fails for each error that is planted."""

import contextlib
import io
import re
from dataclasses import replace
from unittest import mock

import pytest
import torch

from foundry_ext import attention, cli
from foundry_ext.checkpoint.resume import resume
from foundry_ext.commands.selftest import command
from foundry_ext.commands.selftest.cases import all_cases
from foundry_ext.config.hardware import Devices
from foundry_ext.ops.attention import gpu
from foundry_ext.parallel.distributed import DistributedRuntime
from foundry_ext.parallel.runtime import Runtime
from tests.support.processes import run_ranks

pytestmark = pytest.mark.slow


def selftest(*only, options=()):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        status = cli.main(["selftest", *options, "--only", *only])
    return status, printed.getvalue()


@pytest.fixture(autouse=True)
def logging_as_it_was(monkeypatch):
    monkeypatch.setattr(cli, "_show_notices_plainly", lambda: None)


def test_a_family_passes_every_check_and_leaves_nothing(tmp_path, no_network):
    status, table = selftest("t5", options=["--folder", str(tmp_path)])
    assert status == 0, table
    for line in (
        r"gradients .*amp_bf16.* ok ",
        r"resume .* ok ",
        r"speed .* ms; transformers",
        r"All \d+ passed",
    ):
        assert re.search(line, table)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("lost", "precision"), [("softcap", "fp32"), ("window", "amp_bf16"), ("documents", "amp_bf16")]
)
def test_a_kernel_that_ignores_part_of_the_pattern_fails(lost, precision):
    kernel, line = attention.attention, ("gemma", "packed", precision, "one device")

    def faulty(query, key, value, pattern):
        return kernel(query, key, value, replace(pattern, **{lost: None}))

    assert selftest(*line)[0] == 0
    with mock.patch.object(attention, "attention", faulty):
        status, table = selftest(*line)
    assert status == 1 and re.search(r"FAILED +loss .* in model\.\S+; the limits", table)


def test_a_kernel_that_fails_its_trial_fails_the_line_though_another_stands_in(monkeypatch):
    kernel = attention.attention

    def after_a_trial(query, key, value, pattern):
        assert not gpu._works("Triton", query.device, torch.float32, 32, ())
        return kernel(query, key, value, pattern)

    gpu._passes_trial.cache_clear()
    monkeypatch.setattr(gpu, "flash_attention", lambda query, *_: query)
    monkeypatch.setattr(attention, "attention", after_a_trial)
    status, table = selftest("gradients", "llama", "full", "fp32")
    assert status == 1 and "FAILED  The Triton attention kernel failed its trial" in table


def test_lines_that_only_a_gpu_is_given_pass_here_too(monkeypatch):
    cases = all_cases(Devices("cuda", 1, True), ["fp32", "amp_bf16"])
    chosen = [case for case in cases if re.search("long|offloaded|deterministic", " ".join(case.cells))]
    monkeypatch.setattr(command, "all_cases", lambda *_: chosen)
    status, table = selftest("llama")
    assert status == 0 and "All 3 passed" in table, table


def test_a_resume_that_loses_the_optimizers_state_fails():
    def faulty(trainer, checkpointer):
        resume(trainer, checkpointer)
        trainer.state.optimizers[0].state.clear()

    with mock.patch("foundry_ext.training.fit.resume", faulty):
        status, table = selftest("resume", "llama")
    assert status == 1 and "FAILED  steps 3 and 4 differ" in table


def test_a_crash_is_a_failure_and_the_other_lines_still_run():
    with mock.patch.object(Runtime, "forward_backward", side_effect=RuntimeError("out of shared memory")):
        status, table = selftest("llama", "auto, full", "gradients")
    assert status == 1 and table.count("FAILED  RuntimeError: out of shared memory") == 2


def on_two_ranks():
    forward_backward = DistributedRuntime.forward_backward

    def faulty(self, model, microbatches):
        forward_backward(self, model, microbatches)
        self.scale_gradients(model, 1 + 0.001 * self.data_rank)

    sound = selftest("llama", "fp32", "context")
    with mock.patch.object(DistributedRuntime, "forward_backward", faulty):
        return sound, selftest("gradients", "llama", "replicate 2")


def test_a_slightly_wrong_gradient_on_the_second_rank_fails_both():
    (sound, planted), second = run_ranks(on_two_ranks, 2)
    assert sound[0] == 0 and "All 1 passed" in sound[1]
    assert planted[0] == 1 and "gradient 1e-03" in planted[1]
    assert second == ((0, ""), (1, ""))


@pytest.mark.xla
def test_it_runs_on_xla():
    ((status, table),) = run_ranks(
        selftest, 1, "llama", "fp32", "tensor", "--device", "xla", env={"CPU_NUM_DEVICES": "2"}
    )
    assert status == 0 and "2 × XLA CPU" in table


@pytest.mark.parametrize("count", [1, 2, 3, 6, 8, 24, 256])
def test_every_layout_fills_the_devices(count):
    layouts = {case.layout for case in all_cases(Devices("cpu", count, False), ["fp32"])}
    assert {layout.devices for layout in layouts} == {count}
    assert all(128 % layout.weight_shards == 0 for layout in layouts if layout.tensor > 1)


def test_mistaken_options_are_refused(tmp_path, capsys):
    assert selftest("mistral")[0] == selftest("t5", options=["--folder", str(tmp_path / "absent")])[0] == 1
    errors = capsys.readouterr().err
    assert "no line of this machine's table has mistral" in errors and "is not a folder" in errors
