"""The written-down names and keys must be those of the installed libraries."""

import inspect

import pytest
from llmfoundry import registry
from llmfoundry.data import StreamingTextDataset
from llmfoundry.data.finetuning import dataloader as finetuning

from foundry_ext.config import built_in
from foundry_ext.config.components import REGISTRIES
from foundry_ext.training.plugins import constructor_keys
from foundry_ext.training.registry import COMPOSERS, OURS


def constructors(kind):
    found = {
        name: each for part in REGISTRIES[kind] for name, each in getattr(registry, part).get_all().items()
    }
    stock = {
        name: each for name, each in found.items() if each.__module__.startswith(("llmfoundry", "composer"))
    }
    return {**stock, **OURS.get(kind, {})}


@pytest.mark.parametrize("kind", ["optimizer", "scheduler", "algorithm", "callback", "logger"])
def test_keys_match_the_constructors(kind):
    real = {name: set(constructor_keys(each, kind).split()) for name, each in constructors(kind).items()}
    assert {name: set(keys.split()) for name, keys in built_in.KEYS[kind].items()} == real


def test_foundrys_models_and_loaders_are_all_listed():
    assert constructors("model").keys() <= built_in.KEYS["model"].keys()
    for name, builder in constructors("loader").items():
        real = constructor_keys(builder, "loader").replace("!", "")
        assert set(built_in.KEYS["loader"][name].replace("!", "").split()) == set(real.split())


def test_dataset_keys_cover_what_foundry_reads():
    def arguments(*functions):
        names = {name for function in functions for name in inspect.signature(function).parameters}
        return names - {"tokenizer", "batch_size", "kwargs", "allowed_dataset_keys"}

    assert arguments(StreamingTextDataset) <= set(built_in.DATASET_KEYS["text"].split())
    read = arguments(finetuning.dataset_constructor.streaming_dataset_class, finetuning._validate_config)
    read |= {"bos_token_id", "eos_token_id"}  # which it lets pass, and YAMLs carry over from pretraining
    assert read | finetuning._ALLOWED_DATASET_KEYS == set(built_in.DATASET_KEYS["finetuning"].split())


def test_composers_classes_have_the_names_that_foundry_gives_them():
    for kind, classes in COMPOSERS.items():
        assert classes.items() <= constructors(kind).items()
