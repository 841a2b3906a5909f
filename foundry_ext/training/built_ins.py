"""A TrainSpec's default functions. Each takes our own part, or else asks Foundry for it."""

from collections.abc import Callable, Mapping

from composer import ComposerModel, DataSpec
from composer.optim import ComposerScheduler
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import PreTrainedTokenizerBase

from foundry_ext import foundry
from foundry_ext.config import RunConfig
from foundry_ext.config.checks import parse_loader
from foundry_ext.config.sections import OptimizerSection, Section, TokenizerSection
from foundry_ext.data import loaders
from foundry_ext.data.tokenizer import load_tokenizer
from foundry_ext.optim import build
from foundry_ext.training import registry

LossFunction = Callable[..., Tensor | Mapping[str, Tensor]]


def build_tokenizer(tokenizer_config: Mapping[str, object]) -> PreTrainedTokenizerBase:
    section = TokenizerSection.of(tokenizer_config)
    name = section.name or ""
    if name == "tiktoken":
        foundry.require("tokenizer.name: tiktoken")
    is_registered = name == "tiktoken" or registry.plugin_may_register("tokenizer", name)
    return load_tokenizer(section, registry.find("tokenizer", name) if is_registered else None)


def build_dataloader(
    loader_config: Mapping[str, object], tokenizer: PreTrainedTokenizerBase, context: loaders.LoaderContext
) -> DataSpec:
    section = parse_loader(loader_config)
    if section.options is not None:
        return loaders.build_dataloader(section, tokenizer, context)
    foundry.require(f"the loader '{section.name}'")
    from foundry_ext.foundry.loaders import build_foundry_dataloader

    return build_foundry_dataloader(section.without(), tokenizer, context)


def build_optimizer(model: nn.Module, optimizer_config: Mapping[str, object]) -> Optimizer:
    section = OptimizerSection.of(optimizer_config)
    return build.build_optimizer(registry.require("optimizer", section.name), model, section)


def build_scheduler(scheduler_config: Mapping[str, object]) -> ComposerScheduler:
    section = Section.of(scheduler_config)
    constructor = registry.require("scheduler", section.name)
    return build.construct("scheduler", section.name, constructor, section.without("name"))


def build_loss(model: ComposerModel, config: RunConfig) -> LossFunction:
    return model.loss
