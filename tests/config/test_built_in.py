"""The written-down names and keys must be those of the installed libraries."""

import pytest
from llmfoundry import registry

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


@pytest.mark.parametrize("kind", built_in.KEYS)
def test_keys_match_the_constructors(kind):
    real = constructors(kind)
    assert OURS.get(kind, {}).keys() <= built_in.KEYS[kind].keys()
    for name, keys in built_in.KEYS[kind].items():
        assert set(keys.split()) == set(constructor_keys(real[name], kind)), name


@pytest.mark.parametrize("kind", built_in.NAMES)
def test_every_name_is_listed(kind):
    only_ours = {"ext_hf_t5", "hf_llama", "hf_gemma", "hf_t5gemma", "hf_decoder", "text_denoising"}
    assert constructors(kind).keys() == set(built_in.NAMES[kind]) - only_ours


def test_composers_classes_have_the_names_that_foundry_gives_them():
    for kind, classes in COMPOSERS.items():
        assert classes.items() <= constructors(kind).items()
