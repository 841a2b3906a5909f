"""Finds the stored tensors from which each of a model's tensors is made.

Files often keep older names than the model's, and one tensor for each expert where the model has one for all.
transformers has the rules, but applies them only while it loads a whole model into memory.
"""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightTransform,
    dot_natural_key,
    rename_source_key,
)


@dataclass
class Source:
    """The stored tensors that make one tensor of the model."""

    names: list[str]

    def read(self, load: Callable[[str], Tensor]) -> Tensor:
        """The model's tensor. `load` gives a stored tensor by its name."""
        return load(self.names[0])


@dataclass
class _Converted(Source):
    model: PreTrainedModel
    rule: WeightConverter
    first_target: str  # the name by which transformers knows all the results of the rule
    target: str
    patterns: list[str] = field(default_factory=list)  # the rule's pattern that each of `names` matched

    def read(self, load: Callable[[str], Tensor]) -> Tensor:
        rule = copy.deepcopy(self.rule)  # it collects its inputs in itself
        for name, pattern in zip(self.names, self.patterns, strict=True):
            rule.add_tensor(self.first_target, name, pattern, partial(load, name))
        result = rule.convert(self.first_target, model=self.model, config=self.model.config)[self.target]
        return result[0] if isinstance(result, list) else result


def source_finder(model: PreTrainedModel) -> Callable[[Iterable[str]], dict[str, Source]]:
    """A function from the stored names to the sources, by the model's names. Unwanted tensors are listed too.

    It knows the model as it is now, so it can be called once that has been wrapped or cut into stages.
    """
    shapes = {name: tensor.to("meta") for name, tensor in model.state_dict().items()}
    return partial(_find_sources, model, get_model_conversion_mapping(model), shapes)


def _find_sources(
    model: PreTrainedModel,
    rules: list[WeightTransform],
    wanted: dict[str, Tensor],
    stored_names: Iterable[str],
) -> dict[str, Source]:
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]
    renamed: dict[str, Source] = {}
    converted: dict[str, _Converted] = {}
    for stored in sorted(stored_names, key=dot_natural_key):  # expert 2 comes before expert 10
        name, pattern = rename_source_key(stored, renamings, converters, model.base_model_prefix, wanted)
        if name not in wanted and stored in wanted:
            name, pattern = stored, None
        if pattern is None:
            renamed[name] = Source([stored])
            continue
        rule = next(each for each in converters if pattern in each.source_patterns)
        for target_pattern in rule.target_patterns:  # several, where one stored tensor is split
            target = name.replace(rule.target_patterns[0], target_pattern)
            source = converted.setdefault(target, _Converted([], model, rule, name, target))
            source.names.append(stored)
            source.patterns.append(pattern)
    return {**renamed, **converted}
