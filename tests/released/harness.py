"""What the tests and record.py share. It uses only the public interface, so it runs on any release."""

import contextlib
import dataclasses
import json
import shutil
from pathlib import Path

import pytest

import foundry_ext
from foundry_ext.cli import main

HERE = Path(__file__).parent
FROZEN = HERE / "v0_1_0"


def copy_inputs(folder):
    shutil.copytree(FROZEN / "inputs", folder, dirs_exist_ok=True)
    shutil.copytree(HERE / "plugins", folder / "plugins")


def copy_run(name):
    return shutil.copytree(FROZEN / "runs" / name, Path("runs", name), symlinks=True)


def recorded(name):
    return json.loads((FROZEN / "expected" / f"{name}.json").read_text())


def command(*words):
    try:
        return main([str(word) for word in words])
    except SystemExit as stop:
        return stop.code


def metrics(run_dir):
    lines = map(json.loads, Path(run_dir, "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in line.items() if key != "step_seconds"} for line in lines]


def assert_same_metrics(found, expected):
    """Later versions may add keys to a line."""
    for line, old in zip(found, expected, strict=True):
        for key, value in old.items():
            # A gradient's norm feels another processor's rounding more than a loss does.
            tolerance = {"grad_norm": 1e-4, "lr": 1e-7}.get(key, 1e-5)
            assert line[key] == pytest.approx(value, rel=tolerance), f"{key} at step {old['step']}"


@contextlib.contextmanager
def specs_with(**fields):
    before = {}

    def change(spec):
        before[spec.name] = spec
        return dataclasses.replace(spec, **fields)

    foundry_ext.apply_to_train_specs(change)
    try:
        yield
    finally:
        foundry_ext.apply_to_train_specs(lambda spec: before.get(spec.name, spec))


def train_and_watch(config):
    """The batches that reached the loss, and the run's metrics."""
    batches = []

    def build_loss(model, config):
        def loss(outputs, batch):
            batches.append({key: value.tolist() for key, value in batch.items() if hasattr(value, "tolist")})
            return model.loss(outputs, batch)

        return loss

    with specs_with(build_loss_fn=build_loss):
        foundry_ext.train(config)
    return {"batches": batches, "metrics": metrics(config["run_dir"])}


def assert_same_training(found, expected):
    for batch, old in zip(found["batches"], expected["batches"], strict=True):
        # No model reads token_type_ids, which only the tokenizers of transformers 4 returned.
        inputs = {key: value for key, value in old.items() if key != "token_type_ids"}
        assert {key: batch.get(key) for key in inputs} == inputs
    assert_same_metrics(found["metrics"], expected["metrics"])


def exported_weights(folder):
    """Each tensor's size, as plain transformers loads it."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder)
    kind = (
        transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    )
    weights = kind.from_pretrained(folder).state_dict()
    return {name: weight.double().abs().sum().item() for name, weight in weights.items()}
