"""The arguments of `eval` and `generate`, and the mistakes in them that need no torch to find."""

import argparse
import importlib.util
import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Self

from foundry_ext.errors import ConfigError


def _number(kind: type, is_valid: Callable[[float], bool], wanted: str) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            if is_valid(value := kind(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"expected {wanted}, but found '{text}'")

    return parse


_COUNT = _number(int, lambda value: value > 0, "a whole number above 0")
_WHOLE = _number(int, lambda value: 0 <= value < 2**63, "a whole number from 0 up")


def _add_model_arguments(parser: argparse.ArgumentParser, devices: Sequence[str]) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a run's folder, a checkpoint, a Hugging Face folder or a hub name")
    add("--device", choices=["auto", *devices], default="auto")
    add(
        "--precision", choices=["fp32", "amp_bf16", "amp_fp16"], help="default: as in training on that device"
    )
    add("--num_beams", metavar="N", type=_COUNT, default=1, help="above 1, answer by beam search")
    add("--trust_remote_code", action="store_true", help="run the model's own code, or its run's code_paths")


def add_eval_arguments(parser: argparse.ArgumentParser) -> None:
    _add_model_arguments(parser, ["cpu", "gpu", "xla", "tpu"])
    add = parser.add_argument
    add("overrides", metavar="dotted.key=value", nargs="*", default=[], help="a key of the loader")
    add("--data", metavar="PATH", nargs="+", action="extend", default=[], help="text or pairs to score")
    add("--tasks", metavar="A,B", action="append", default=[], help="lm-evaluation-harness's, or YAML files")
    add("--output", metavar="FILE.json", help="where to write the results; predictions go beside it")
    add("--max_seq_len", metavar="N", type=_COUNT, help="tokens in a row (default: the run's, or 512)")
    add("--limit", metavar="N", type=_COUNT, help="score only the first N rows, pairs or questions")
    add("--batch_size", metavar="N", type=_COUNT, help="rows at a time on each device")
    add("--max_new_tokens", metavar="N", type=_COUNT, help="default: twice the longest response")
    add("--num_fewshot", metavar="N", type=_WHOLE, help="solved examples before each question of a task")
    add("--chat", action="store_true", help="put the tasks' questions through the chat template")


def add_generate_arguments(parser: argparse.ArgumentParser) -> None:
    _add_model_arguments(parser, ["cpu", "gpu"])
    add = parser.add_argument
    add("prompts", metavar="PROMPT", nargs="+", help="each is taken by itself, so quote one that has spaces")
    add("--max_new_tokens", metavar="N", type=_COUNT, default=128, help="default: %(default)s")
    temperature = _number(float, lambda value: 0 <= value < math.inf, "a number from 0 up")
    add("--temperature", metavar="T", type=temperature, default=0.0, help="above 0 it samples (default: 0)")
    share = _number(float, lambda value: 0 < value <= 1, "a number above 0 and up to 1")
    add("--top_p", metavar="P", type=share, help="sample from the likeliest tokens that add up to P")
    add("--seed", metavar="N", type=_WHOLE, help="makes samples repeatable")
    add(
        "--chat",
        action=argparse.BooleanOptionalAction,
        help="use the chat template (default: if there is one)",
    )
    add("--system", metavar="TEXT", help="the chat's system message")


@dataclass(frozen=True)
class _ModelOptions:
    model: str
    device: str
    precision: str | None
    num_beams: int
    trust_remote_code: bool

    @classmethod
    def of(cls, args: argparse.Namespace, **changes: object) -> Self:
        given = dict(vars(args))
        given.update(changes)
        return cls(**{field.name: given[field.name] for field in fields(cls)})


@dataclass(frozen=True)
class GenerateOptions(_ModelOptions):
    prompts: Sequence[str]
    max_new_tokens: int
    temperature: float
    top_p: float | None
    seed: int | None
    chat: bool | None
    system: str | None

    def __post_init__(self) -> None:
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise ConfigError("generate runs in one process. Start it without `composer`.")
        if re.search(r"[\ud800-\udfff]", " ".join([*self.prompts, self.system or ""])):  # undecoded bytes
            raise ConfigError("A prompt isn't valid UTF-8. Convert it, as with `iconv -t utf-8`.")
        if not self.temperature and (self.top_p is not None or self.seed is not None):
            raise ConfigError("--top_p and --seed are for sampling. Add --temperature, such as 0.8.")
        if self.temperature and self.num_beams > 1:
            raise ConfigError("--num_beams searches and --temperature samples. Remove one.")
        if self.system is not None and self.chat is False:
            raise ConfigError("--system goes into the chat template, which --no-chat turns off. Remove one.")


@dataclass(frozen=True)
class EvalOptions(_ModelOptions):
    data: Sequence[str]
    overrides: Sequence[str]
    tasks: Sequence[str]
    output: Path | None
    max_seq_len: int | None
    limit: int | None
    batch_size: int | None
    max_new_tokens: int | None
    num_fewshot: int | None
    chat: bool

    @classmethod
    def of(cls, args: argparse.Namespace, **changes: object) -> Self:
        # --data takes every word after it, since a shell expands a glob to several.
        settings = [word for word in args.data if re.match(r"[\w.]+=", word) and not os.path.exists(word)]
        return super().of(
            args,
            data=[word for word in args.data if word not in settings],
            overrides=[*settings, *args.overrides],
            tasks=[name.strip() for names in args.tasks for name in names.split(",") if name.strip()],
            output=args.output and Path(args.output).expanduser(),
        )

    @property
    def has_data(self) -> bool:
        return bool(self.data or self.overrides)

    def __post_init__(self) -> None:
        if not self.has_data and not self.tasks:
            raise ConfigError("There is nothing to score. Give --data, --tasks or both.")
        if not self.tasks and (self.chat or self.num_fewshot is not None):
            raise ConfigError("--chat and --num_fewshot are for --tasks. Add that, or leave them out.")
        if self.tasks and self.device in ("xla", "tpu"):
            raise ConfigError(
                "--tasks can't run on XLA, which compiles every shape. Use --device cpu or gpu."
            )
        if self.tasks and importlib.util.find_spec("lm_eval") is None:
            raise ConfigError("--tasks needs the `eval` extra: python -m foundry_ext.install eval")
