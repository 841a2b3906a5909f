"""Parse and check the inside of each section, as far as that is possible without importing torch."""

from collections.abc import Collection, Mapping

from pydantic import BaseModel, ConfigDict, TypeAdapter, create_model

from foundry_ext.config import built_in
from foundry_ext.config.components import Component, check_keys, components, may_come_from_a_plugin
from foundry_ext.config.datasets import Strict
from foundry_ext.config.flavors import FLAVORS
from foundry_ext.config.keys import Block, Key, put, walk
from foundry_ext.config.loaders import loader_schema
from foundry_ext.config.model import ModelOptions
from foundry_ext.config.problems import Problems
from foundry_ext.config.sections import LoaderSection, ModelSection, TokenizerSection
from foundry_ext.config.validation import choices, validate, validate_or_raise
from foundry_ext.config.values import Time, as_number, split_time
from foundry_ext.errors import nearest_hint

# Model names whose options are ModelOptions, each with its flavors.
_FLAVORS_BY_MODEL = {**FLAVORS, "ext_hf_t5": FLAVORS["hf_t5"], "hf_decoder": {}, "hf_causal_lm": {}}
_SECTIONS = {
    "model": ModelSection,
    "tokenizer": TokenizerSection,
    **dict.fromkeys(("train_loader", "eval_loader", "eval_loaders"), LoaderSection),
}
_PATTERN_KEYS = {"disable_grad", "param_str_match"}  # regular expressions, which may be all digits
_FIELDS: Block = {name: (kind, None) for name, kind in built_in.TYPES.items()}
_CommonValues = create_model("CommonValues", __config__=ConfigDict(extra="allow"), **_FIELDS)


class TokenizerOptions(Strict):
    name: str
    kwargs: Block | None = None


def parse_sections(values: Block, problems: Problems) -> None:
    """Make typed sections of the blocks in `values`, in place, and report the mistakes inside them."""
    for key, section in _SECTIONS.items():
        if isinstance(block := values.get(key), dict):
            values[key] = section(block)
        elif isinstance(block, list):
            values[key] = [section(each) if isinstance(each, dict) else each for each in block]
    if isinstance(values.get("tokenizer"), dict):
        validate(TokenizerOptions, values["tokenizer"], ("tokenizer",), problems)
    for component in components(values, problems):
        _check_component(component, values, problems)
    _check_combinations(values, problems)
    _check_decay_unit(values, problems)


def parse_loader(block: Mapping[str, object]) -> LoaderSection:
    """A loader's block that doesn't come straight from a run's config, such as one that a plugin edited."""
    loader = LoaderSection.of(block)
    schema = loader_schema(loader)
    if schema and loader is not block:
        loader.options = validate_or_raise(schema, loader)
    return loader


def _check_component(part: Component, values: Block, problems: Problems) -> None:
    """What this leaves unchecked, `load_plugins` checks against the real constructor."""
    if part.kind in ("optimizer", "scheduler", "algorithm"):
        _unquote_numbers(part.block)
    if part.name not in built_in.NAMES[part.kind]:
        hint = nearest_hint(part.name, built_in.NAMES[part.kind])
        if hint and not may_come_from_a_plugin(part, values):
            problems.add(part.name_key, f"unknown {part.kind} '{part.name}'.{hint}")
    elif isinstance(part.block, ModelSection):
        _unquote_numbers(part.block.get("config_overrides"))
        if part.name in _FLAVORS_BY_MODEL:
            check_model_options(part.block, _FLAVORS_BY_MODEL[part.name], problems)
    elif isinstance(part.block, LoaderSection):
        _check_loader(part.block, part.key, problems)
    elif part.kind in built_in.KEYS:
        if part.name in built_in.KEYS[part.kind]:
            check_keys(part, built_in.KEYS[part.kind][part.name].split(), problems)
        validate(_CommonValues, part.block, part.key, problems)


def _unquote_numbers(block: object) -> None:
    for key, value in walk(block):
        if isinstance(value, str) and key and not _PATTERN_KEYS.intersection(key):
            put(block, key, as_number(value))


def check_model_options(
    model: ModelSection,
    flavors: Collection[str],
    problems: Problems,
    schema: type[ModelOptions] = ModelOptions,
) -> None:
    """Check the section of a model whose options are ModelOptions."""
    flavor = model.get("flavor")
    if isinstance(flavor, str) and flavor not in flavors:
        hint = choices(flavor, flavors) or " `foundry-ext list` shows the models that have flavors."
        problems.add(("model", "flavor"), f"{model.name} has no flavor '{flavor}'.{hint}")
    options = validate(schema, model, ("model",), problems)
    if options is None:
        return
    model.options = options
    model.defaults = {**_defaults(options), "pretrained": not options.flavor, "config_overrides": {}}
    if not options.flavor and not options.pretrained_model_name_or_path:
        either = f", or a flavor ({', '.join(flavors)})" if flavors else ""
        problems.add(("model",), f"give pretrained_model_name_or_path{either}.")


def _check_loader(loader: LoaderSection, key: Key, problems: Problems) -> None:
    if isinstance(key[-1], int) and not loader.label:
        problems.add((*key, "label"), "required: each loader in a list needs a name for its metrics.")
    schema = loader_schema(loader)
    if schema:
        loader.options = validate(schema, loader, key, problems)
        loader.defaults = _defaults(loader.options) if loader.options else {}
    elif validate(_CommonValues, loader, key, problems):
        validate(_CommonValues, loader.get("dataset", {}), (*key, "dataset"), problems)


def _defaults(options: BaseModel) -> Block:
    defaults = {}
    for name, value in options:
        field = type(options).model_fields[name]
        if isinstance(value, BaseModel):
            defaults[name] = _defaults(value)
        elif not field.is_required():
            defaults[name] = field.default
    return defaults


def _check_combinations(values: Block, problems: Problems) -> None:
    for key in ("eval_max_new_tokens", "eval_num_beams"):
        if values.get(key) is not None and not values.get("eval_generate"):
            problems.add((key,), "needs eval_generate: true. Add that, or remove this.")
    for key in ("patience", "keep_best_direction"):
        if values.get(key) is not None and not values.get("keep_best"):
            problems.add((key,), "needs a figure to follow. Add keep_best: eval_cross_entropy, or another.")
    for key, other in (
        ("eval_loader", "eval_loaders"),
        ("icl_tasks", "icl_tasks_str"),
        ("eval_gauntlet", "eval_gauntlet_str"),
    ):
        if values.get(key) is not None and values.get(other) is not None:
            problems.add((other,), f"can't be set together with {key}. Keep only {key}.")


def _check_decay_unit(values: Block, problems: Problems) -> None:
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
