"""The sections of a run's config that each describe one part: model, tokenizer, loader, optimizer."""

import os
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Self

from omegaconf import OmegaConf
from pydantic import GetCoreSchemaHandler
from pydantic_core import CoreSchema, core_schema

from foundry_ext.config.keys import Block
from foundry_ext.config.loaders import LoaderOptions
from foundry_ext.config.model import ModelOptions


def plain_copy(value: object) -> Any:
    """Dicts, lists and text all the way down, from OmegaConf's containers, tuples and paths too."""
    if OmegaConf.is_config(value):
        value = OmegaConf.to_container(value, resolve=True)
    if isinstance(value, Mapping):
        return {key: plain_copy(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain_copy(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


class Section(Block):
    """As a dict, the block as it was written: plugins and config.yaml get that. We read the attributes."""

    def __init__(self, block: Mapping[str, object]) -> None:
        super().__init__(block)
        # What the keys that are left out amount to, nested like the block. Filled in as it is validated.
        self.defaults: Block = {}

    @classmethod
    def of(cls, block: Mapping[str, object]) -> Self:
        return block if isinstance(block, cls) else cls(plain_copy(block))

    @classmethod
    def __get_pydantic_core_schema__(cls, _: type, handler: GetCoreSchemaHandler) -> CoreSchema:
        def keep_or_wrap(value: object, as_dict: core_schema.ValidatorFunctionWrapHandler) -> "Section":
            return value if isinstance(value, cls) else cls(as_dict(value))

        return core_schema.no_info_wrap_validator_function(keep_or_wrap, handler(Block))

    @property
    def name(self) -> str:
        return self.get("name")  # type: ignore[return-value]

    def without(self, *keys: str) -> Block:
        """A plain copy, which its receiver is free to change."""
        return {key: plain_copy(value) for key, value in self.items() if key not in keys}


class ModelSection(Section):
    @cached_property
    def options(self) -> ModelOptions:
        """Validation sets this for our wrappers. Another class checks its own keys, so here they aren't."""
        return ModelOptions.model_construct(
            **{k: v for k, v in self.items() if k in ModelOptions.model_fields}
        )

    @property
    def source(self) -> str:
        return self.options.flavor or self.options.pretrained_model_name_or_path or ""


class TokenizerSection(Section):
    @property
    def kwargs(self) -> Block:
        return plain_copy(self.get("kwargs") or {})


class LoaderSection(Section):
    options: LoaderOptions | None = None  # validation sets this for a loader of ours

    @property
    def label(self) -> str | None:
        return self.get("label")

    @property
    def dataset(self) -> Block:
        block = self.get("dataset")
        return block if isinstance(block, dict) else {}

    def unlabelled(self) -> "LoaderSection":
        section = LoaderSection(self.without("label"))
        section.options = self.options
        return section


class OptimizerSection(Section):
    @property
    def disable_grad(self) -> list[str]:
        patterns = self.get("disable_grad") or []
        return [patterns] if isinstance(patterns, str) else patterns

    @property
    def param_groups(self) -> list[Block] | None:
        return self.get("param_groups")

    @property
    def kwargs(self) -> Block:
        return self.without("name", "disable_grad", "param_groups")
