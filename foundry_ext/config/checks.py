"""Parse and check the inside of each section, as far as that is possible without importing torch."""

import warnings
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from pydantic import BaseModel, TypeAdapter

from foundry_ext.config import built_in
from foundry_ext.config.components import (
    Component,
    check_keys,
    components,
    may_come_from_a_plugin,
    refuse_name,
)
from foundry_ext.config.datasets import DatasetOptions, FinetuningDataset, Strict
from foundry_ext.config.flavors import FLAVORS
from foundry_ext.config.keys import look_up, walk
from foundry_ext.config.loaders import loader_schema
from foundry_ext.config.model import ModelOptions
from foundry_ext.config.problems import Origins, Problems
from foundry_ext.config.schema import Block
from foundry_ext.config.sections import LoaderSection, ModelSection, TokenizerSection
from foundry_ext.config.validation import choices, validate
from foundry_ext.config.values import Time, as_number, split_time

# Model names whose options are ModelOptions, each with its flavors.
_FLAVORS_BY_MODEL = {**FLAVORS, "ext_hf_t5": FLAVORS["hf_t5"], "hf_decoder": {}, "hf_causal_lm": {}}
_SECTIONS = {
    "model": ModelSection,
    "tokenizer": TokenizerSection,
    **dict.fromkeys(("train_loader", "eval_loader", "eval_loaders"), LoaderSection),
}
_NUMERIC_KINDS = ("optimizer", "scheduler", "algorithm")
_PATTERN_KEYS = {"disable_grad", "param_str_match"}  # regular expressions, which may be all digits


class TokenizerOptions(Strict):
    name: str
    kwargs: Block | None = None


def parse_sections(values: dict[str, Any], problems: Problems) -> None:
    """Make typed sections of the blocks in `values`, in place, and report the mistakes inside them."""
    for key, section in _SECTIONS.items():
        if isinstance(block := values.get(key), dict):
            values[key] = section(block)
        elif isinstance(block, list):
            values[key] = [section(each) if isinstance(each, dict) else each for each in block]
    if isinstance(values.get("tokenizer"), dict):
        validate(TokenizerOptions, values["tokenizer"], ("tokenizer",), problems)
    for component in components(values, problems):
        known = built_in.KEYS[component.kind]
        if component.kind in _NUMERIC_KINDS:
            _unquote_numbers(component.block)
        if component.name not in known:
            if not may_come_from_a_plugin(component, values):
                refuse_name(component, known, problems)
        elif component.kind == "model":
            _check_model(component, problems)
        elif component.kind == "loader":
            _check_loader(component, problems)
        else:
            types = built_in.TYPES if component.kind in _NUMERIC_KINDS else {}
            check_keys(component, known[component.name], types, problems)
    _check_combinations(values, problems)
    _check_decay_unit(values, problems)
    _check_examples_stay_apart(values, problems)


def parse_loader(block: Mapping[str, Any]) -> LoaderSection:
    """A loader's block that doesn't come straight from a run's config, such as one that a plugin edited."""
    loader = LoaderSection.of(block)
    if loader is not block and (schema := loader_schema(loader)):
        problems = Problems(Origins())
        loader.options = validate(schema, loader, (), problems)
        problems.raise_if_any()
    return loader


def _unquote_numbers(block: Any) -> None:
    for key, value in walk(block):
        if isinstance(value, str) and key and not _PATTERN_KEYS.intersection(key):
            look_up(block, key[:-1])[key[-1]] = as_number(value)


def check_model_options(
    model: Component, flavors: Collection[str], problems: Problems, schema: type[ModelOptions] = ModelOptions
) -> None:
    """Check the section of a model whose options are ModelOptions."""
    flavor = model.block.get("flavor")
    if isinstance(flavor, str) and flavor not in flavors:
        hint = choices(flavor, flavors) or " `foundry-ext list` shows the models that have flavors."
        problems.add((*model.key, "flavor"), f"{model.name} has no flavor '{flavor}'.{hint}")
    options = validate(schema, model.block, model.key, problems)
    if options is None:
        return
    model.block.options = options
    model.block.defaults = {**_defaults(options), "pretrained": not options.flavor, "config_overrides": {}}
    if not options.flavor and not options.pretrained_model_name_or_path:
        either = f", or a flavor ({', '.join(flavors)})" if flavors else ""
        problems.add(model.key, f"give pretrained_model_name_or_path{either}.")


def _check_model(model: Component, problems: Problems) -> None:
    _unquote_numbers(model.block.get("config_overrides"))
    if model.name in _FLAVORS_BY_MODEL:
        check_model_options(model, _FLAVORS_BY_MODEL[model.name], problems)


def _check_loader(loader: Component, problems: Problems) -> None:
    if isinstance(loader.key[-1], int) and not loader.block.get("label"):
        problems.add((*loader.key, "label"), "required: each loader in a list needs a name for its metrics.")
    if schema := loader_schema(loader.block):
        if options := validate(schema, loader.block, loader.key, problems):
            loader.block.options, loader.block.defaults = options, _defaults(options)
        return
    check_keys(loader, built_in.KEYS["loader"][loader.name], {"dataset": Block}, problems)
    dataset = loader.block.get("dataset")
    if loader.name in built_in.DATASET_KEYS and isinstance(dataset, dict):
        block = replace(loader, kind="dataset", key=(*loader.key, "dataset"), block=dataset)
        # Our keys are known too: the loader says which of them it can honour for Foundry's shards.
        ours = " ".join(DatasetOptions.model_fields) if loader.name == "text" else "path"
        check_keys(block, f"{built_in.DATASET_KEYS[loader.name]} {ours}", {"shuffle": bool}, problems)


def _defaults(options: BaseModel) -> dict[str, Any]:
    return {
        key: _defaults(value) if isinstance(value, BaseModel) else type(options).model_fields[key].default
        for key, value in options
        if isinstance(value, BaseModel) or not type(options).model_fields[key].is_required()
    }


def _check_combinations(values: dict[str, Any], problems: Problems) -> None:
    if values.get("eval_max_new_tokens") is not None and not values.get("eval_generate"):
        problems.add(("eval_max_new_tokens",), "needs eval_generate: true. Add that, or remove this.")
    for key, other in (
        ("eval_loader", "eval_loaders"),
        ("icl_tasks", "icl_tasks_str"),
        ("eval_gauntlet", "eval_gauntlet_str"),
    ):
        if values.get(key) is not None and values.get(other) is not None:
            problems.add((other,), f"can't be set together with {key}. Keep only {key}.")


def _check_examples_stay_apart(values: dict[str, Any], problems: Problems) -> None:
    """Foundry's models drop a batch's `sequence_id` without a word."""
    model = values["model"] if isinstance(values.get("model"), dict) else {}
    attention = model.get("attn_config")
    if model.get("name") == "hf_causal_lm":
        remedy = "Use model.name: hf_decoder."
    elif model.get("name") == "mpt_causal_lm" and not (
        isinstance(attention, dict) and attention.get("attn_uses_sequence_id")
    ):
        remedy = "Set model.attn_config.attn_uses_sequence_id: true."
    else:
        return
    fault = f"{model['name']} lets the texts in a row attend to one another. {remedy}"
    for loader in components(values, Problems(Origins())):
        dataset = getattr(getattr(loader.block, "options", None), "dataset", None)
        if isinstance(dataset, FinetuningDataset) and dataset.packs:
            problems.add((*loader.key, "dataset", "packing" if dataset.packing else "packing_ratio"), fault)
        elif isinstance(dataset, DatasetOptions) and dataset.mask_documents:  # 0.1.0 ran this
            warnings.warn(f"dataset.mask_documents has no effect: {fault}", stacklevel=1)


def _check_decay_unit(values: dict[str, Any], problems: Problems) -> None:
    """`wsd` counts its decay back from the run's end, so the two must be in one unit."""
    scheduler = values.get("scheduler")
    if not isinstance(scheduler, dict) or scheduler.get("name") != "wsd":
        return
    try:
        times = [
            TypeAdapter(Time).validate_python(time) for time in (scheduler["t_decay"], values["max_duration"])
        ]
    except (KeyError, ValueError):  # the default, or a mistake that is reported already
        return
    decay, run = (split_time(time)[1].replace("ep", "ba") for time in times)
    if decay != "dur" and (decay != run or decay == "sec"):
        either = "" if run == "sec" else f", or a time in the unit of max_duration ({times[1]})"
        problems.add(("scheduler", "t_decay"), f"expected a share of the run, such as 0.2dur{either}.")
