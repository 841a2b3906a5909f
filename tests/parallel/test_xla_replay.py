"""Replayed steps against steps that are traced anew, on four XLA CPU devices."""

import contextlib
import io
import logging
import math
import os
import re

import pytest
from composer.core import Callback

from foundry_ext import ComposerHFLlama
from foundry_ext.config import parse_config
from foundry_ext.parallel.local_shards import local_data
from tests.support.processes import run_ranks
from tests.support.runs import read_metrics, tiny_config
from tests.support.wrappers import assert_tensors_close

pytestmark = [pytest.mark.slow, pytest.mark.xla]

STEPS = 5
ONE_LAYER = {"num_hidden_layers": 1}
COMMON = {
    "device": "xla",
    "save_interval": "0ba",
    "max_duration": f"{STEPS}ba",
    "scheduler": {"name": "cosine_with_warmup", "t_warmup": "2ba"},
    "algorithms": {"gradient_clipping": {"clipping_type": "norm", "clipping_threshold": 1.0}},
    "model__config_overrides": ONE_LAYER,
}
CASES = {
    "t5": (
        "t5",
        {
            "model__config_overrides": {"num_layers": 1, "num_decoder_layers": 1, "dropout_rate": 0.2},
            "optimizer": {"name": "muon", "lr": 0.02, "weight_decay": 0.1, "scale_parameter": True},
            "train_loader__dataset__eval_fraction": 0.1,
            "eval_interval": "2ba",
        },
    ),
    "recomputed": (
        "llama",
        {
            "model__config_overrides": {**ONE_LAYER, "attention_dropout": 0.3},
            "model__peft_config": {"r": 4, "target_modules": ["q_proj", "v_proj"], "lora_dropout": 0.2},
            "optimizer": {"name": "adafactor", "lr": 0.01},
            "activation_checkpointing": True,
            "device_train_microbatch_size": 1,
        },
    ),
}


def count(metric):
    from torch_xla.debug import metrics

    return (metrics.metric_data(metric) or [0])[0]


class Watcher(Callback):
    """Keeps the last gradients and weights, and notes the steps that were traced or compiled."""

    def __init__(self, replay_safe=True, before_step=None):
        self.replay_safe, self.before_step = replay_safe, before_step or {}
        self.traced, self.compiled = set(), set()

    def batch_start(self, state, logger):
        self.step, self.compilations = int(state.timestamp.batch) + 1, count("CompileTime")
        self.before_step.pop(self.step, lambda state: None)(state)

    def before_loss(self, state, logger):
        self.traced.add(self.step)

    after_train_batch = before_loss

    def batch_end(self, state, logger):
        if count("CompileTime") > self.compilations:
            self.compiled.add(self.step)

    def fit_end(self, state, logger):
        self.tensors = {}
        for name, weight in state.model.named_parameters():
            held = {"weight": weight, "gradient": weight.grad, **state.optimizers[0].state.get(weight, {})}
            for kind, value in held.items():
                parts = {} if value is None else local_data(value)
                self.tensors |= {(name, kind, box): part for box, part in parts.items()}


def run(folder, watcher, family="llama", cls=None, **settings):
    from foundry_ext.training.fit import fit

    said, logger = io.StringIO(), logging.getLogger("foundry_ext")
    handler = logging.StreamHandler(said)
    logger.addHandler(handler)
    logger.setLevel("INFO")
    config = parse_config(tiny_config(family, folder, **COMMON | settings))
    functions = {"build_metrics_processor_fn": lambda _: watcher} | ({"cls": cls} if cls else {})
    with contextlib.redirect_stdout(said):
        fit(config, exports=False, **functions).close()
    logger.removeHandler(handler)
    records = [
        {k: v for k, v in line.items() if k != "step_seconds"} for line in read_metrics(folder / "run")
    ]
    seen = {name: getattr(watcher, name) for name in ("traced", "compiled", "tensors")}
    return seen | {"records": records, "said": said.getvalue()}


def assert_same_run(replayed, traced):
    for record, expected in zip(replayed["records"], traced["records"], strict=True):
        assert record == pytest.approx(expected, rel=1e-5)
    assert_tensors_close(replayed["tensors"], traced["tensors"])


def limits(loss):
    return lambda state: setattr(state, "update_limits", (loss, math.inf))


def changes():
    """What a callback does before some steps, in spite of calling itself safe."""

    def freeze(state):
        limits(math.inf)(state)
        state.model.model.model.norm.weight.requires_grad_(False)

    def shorten(state):
        state.batch = {name: value[:, :16] for name, value in state.batch.items()}

    return {
        1: limits(0.0),
        2: limits(math.inf),
        3: limits(0.0),
        4: freeze,
        6: lambda state: setattr(state.model, "z_loss", 0.1),
        7: lambda state: state.optimizers[0].param_groups[0].update(betas=(0.5, 0.6)),
        8: shorten,
    }


class Annealed(ComposerHFLlama):
    replay_safe = True  # and so it would be, if its subclass didn't read the step


class ReadsTheStep(Annealed):
    steps = iter(())
    batch_dependent_terms = ("total",)  # or the check before the first step would use some up

    def loss(self, outputs, batch):
        return {"total": outputs["loss"] * (1.0 if next(self.steps) < 20 else 3.0), "plain": outputs["loss"]}


class Counts(ComposerHFLlama):
    replay_safe = True  # wrongly
    calls = 0

    def loss(self, outputs, batch):
        self.calls += 1
        return {"total": outputs["loss"] * (self.calls + 1), "plain": outputs["loss"]}


def all_runs(folder):
    results = {}
    for name, (family, settings) in CASES.items():
        results[name] = [
            run(folder / f"{name}{safe}", Watcher(safe), family, **settings) for safe in (True, False)
        ]
    settings = {"max_duration": "9ba", "parallelism": {"replicate": 2, "tensor": 2}}
    results["changed"] = [
        run(folder / f"changed{safe}", Watcher(safe, changes()), **settings) for safe in (True, False)
    ]
    ReadsTheStep.steps = iter(range(1, 100))
    results["reads the step"] = run(folder / "reads", Watcher(), cls=ReadsTheStep, max_duration="21ba")
    results["counts"] = run(folder / "counts", Watcher(), cls=Counts)
    return results


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return run_ranks(all_runs, 1, tmp_path_factory.mktemp("replay"))[0]


@pytest.mark.parametrize("case", CASES)
def test_a_replay_gives_the_figures_gradients_weights_and_moments_of_tracing_anew(runs, case):
    replayed, traced = runs[case]
    # A tensor that no axis divides is marked as whole only by the first update, which makes a new recording.
    assert (replayed["traced"] - {2}, traced["traced"]) == ({1}, set(range(1, STEPS + 1)))
    assert "traced once and replayed" in replayed["said"]
    assert "traced anew each time, since Watcher may" in traced["said"]
    assert_same_run(replayed, traced)


@pytest.mark.parametrize("case", CASES)
def test_only_the_first_step_compiles(runs, case):
    assert runs[case][0]["compiled"] == {1}
    assert "Compiling the update." in runs[case][0]["said"]


def test_limits_are_inputs_and_a_changed_model_optimizer_or_shape_is_recorded_again(runs):
    replayed, traced = runs["changed"]
    assert [record["step"] for record in replayed["records"] if record.get("skipped")] == [1, 3]
    assert replayed["traced"] - {2} == {1, 4, 6, 7, 8}
    assert_same_run(replayed, traced)


def weights_of_loss(result):
    return [round(record["loss"] / record["plain"]) for record in result["records"]]


def test_a_subclass_is_traced_anew_unless_it_declares_itself_safe(runs):
    assert weights_of_loss(runs["reads the step"]) == [1] * 19 + [3] * 2
    assert "traced anew each time, since ReadsTheStep may" in runs["reads the step"]["said"]


def test_a_model_that_counts_its_calls_is_traced_anew_whatever_it_declares(runs):
    assert weights_of_loss(runs["counts"]) == [2, 3, 4, 5, 6]
    assert "traced once and replayed" in runs["counts"]["said"]
    assert "since the microbatch sets an attribute" in runs["counts"]["said"]


def evicted(folder):
    """The cache holds one program, so each recording has gone by the time it is needed again."""
    return run(folder, Watcher(), max_duration="2ba", device_train_microbatch_size=1)


@pytest.fixture(scope="module")
def dumped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("evicted")
    flags = f"{os.environ['XLA_FLAGS']} --xla_dump_to={folder / 'programs'} --xla_dump_hlo_as_text"
    (result,) = run_ranks(evicted, 1, folder, env={"XLA_COMPILATION_CACHE_SIZE": "1", "XLA_FLAGS": flags})
    return result, [path.read_text() for path in sorted(folder.glob("programs/*cpu_after_optimizations.txt"))]


def test_an_evicted_program_is_recorded_again(dumped, runs):
    result, _ = dumped
    assert result["traced"] == result["compiled"] == {1, 2}
    # The first rate is zero, so both runs begin with the same weights twice.
    losses = [[record["loss"] for record in each["records"][:2]] for each in (result, runs["changed"][1])]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_weights_gradients_and_moments_are_updated_in_their_own_memory(dumped):
    result, programs = dumped
    weights = len({name for name, _, _ in result["tensors"]})
    aliases = [len(re.findall("(?:may|must)-alias", program.partition("\n")[0])) for program in programs]
    # In each step, the second microbatch adds to the gradients, and the update has two moments as well.
    assert [count for count in aliases if count] == [weights, 4 * weights] * 2
