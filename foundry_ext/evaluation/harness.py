"""Hand a model to lm-evaluation-harness."""

import contextlib
import logging
import math
import os
import sys
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import TypeVar

import lm_eval.evaluator
from lm_eval.api.group import Group
from lm_eval.api.instance import Instance
from lm_eval.api.task import Task
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from foundry_ext.data.finetuning.encoder import prompt_ids
from foundry_ext.data.sources.hub import without_download_counts
from foundry_ext.data.tokenizer import leading_ids
from foundry_ext.errors import ConfigError, DataError, nearest_hint
from foundry_ext.evaluation.decoding import Tokens, end_ids, generating_with, padded
from foundry_ext.parallel.ranks import Ranks
from foundry_ext.parallel.runtime import AUTOCAST_DTYPES, Runtime

Result = TypeVar("Result")

_BOOTSTRAP_DRAWS = 10_000  # for an error bar, which is then good to 1%


class Scorer(HFLM):
    """The harness's model, with special tokens as in training, and with requests shared among the ranks.

    The harness's own sharing deals out documents, and then draws other few-shot examples on each rank count.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        runtime: Runtime,
        ranks: Ranks,
        batch_size: int,
        max_seq_len: int | None,
        chat: bool,
    ) -> None:
        # It warns twice that the model is already built.
        logging.getLogger(HFLM.__module__).addFilter(lambda record: "`pretrained`" not in str(record.msg))
        # Given the model itself, it would tie the head to the embedding, and undo an adapter's own head.
        super().__init__(
            SimpleNamespace(device=runtime.device, config=model.config),
            tokenizer=tokenizer,
            backend="seq2seq" if model.config.is_encoder_decoder else "causal",
            batch_size=batch_size,
            max_length=max_seq_len,
            mixed_precision_dtype=AUTOCAST_DTYPES.get(runtime.precision),
            softmax_dtype="float32",
            prefix_token_id=(leading_ids(tokenizer) or [tokenizer.eos_token_id])[0],  # before a document
        )
        self._model, self.ranks, self.chat = model, ranks, chat

    def tok_encode(self, string: str, **_: object) -> Tokens:
        return self.tokenizer.encode(string, add_special_tokens=False)

    def _prompt(self, text: str) -> Tokens:
        if self.chat:  # the template has written the special tokens
            return self.tok_encode(text)
        return prompt_ids(self.tokenizer, text, self.backend == "seq2seq") or [self.prefix_token_id]

    def _encode_pair(self, context: str, continuation: str) -> tuple[Tokens, Tokens]:
        # The harness moves the white space that ends a context to the continuation.
        return self._prompt(context.rstrip()), super()._encode_pair(context, continuation)[1]

    def tok_batch_encode(
        self, strings: Sequence[str], left_truncate_len: int, **_: object
    ) -> tuple[Tensor, Tensor]:
        rows = [self._prompt(text)[-left_truncate_len:] for text in strings]
        return padded(rows, max(map(len, rows)), self.tokenizer.pad_token_id, self.backend == "causal")

    def _model_generate(self, context: Tensor, max_length: int, **settings: object) -> Tensor:
        if self.backend == "seq2seq":  # the harness adds the batch's longest prompt to the answer's limit
            max_length += 1 - context.shape[1]
        return super()._model_generate(context, max_length, **settings)

    def loglikelihood(self, requests: list[Instance], **_: object) -> list[tuple[float, bool]]:
        return self._share(super().loglikelihood, requests)

    def loglikelihood_rolling(self, requests: list[Instance], **_: object) -> list[float]:
        return self._share(super().loglikelihood_rolling, requests)

    def generate_until(self, requests: list[Instance], **_: object) -> list[str]:
        ends = sorted(end_ids(self.model, self.tokenizer))
        with generating_with(self.model, eos_token_id=ends):
            return self._share(super().generate_until, requests)

    def get_model_info(self) -> dict[str, str]:
        return {}  # the harness would ask the hub about the model

    def _share(self, answer: Callable[..., list[Result]], requests: list[Instance]) -> list[Result]:
        ranks, size = self.ranks, math.ceil(len(requests) / self.ranks.size)
        own = requests[ranks.rank * size : (ranks.rank + 1) * size]
        answers = answer(own, disable_tqdm=not ranks.is_first) if own else []
        return [each for part in ranks.gather(answers) for each in part]


class Tasks:
    """The harness's tasks by name, and tasks of the user's own as YAML files."""

    def __init__(self, names: Sequence[str]) -> None:
        """Checks the names and fetches the data, so that a mistake is found before a model is loaded."""
        names = list(dict.fromkeys(map(os.path.expanduser, names)))
        named = [name for name in names if not name.endswith((".yaml", ".yml"))]
        if missing := [name for name in names if name not in named and not os.path.isfile(name)]:
            raise ConfigError(f"--tasks: there is no file {missing[0]} (looked from {os.getcwd()}).")
        self._manager = TaskManager(include_defaults=bool(named))  # listing its own takes seconds
        if unknown := [name for name in named if name not in self._manager.all_tasks]:
            raise ConfigError(
                f"--tasks: lm-evaluation-harness has no task '{unknown[0]}'. `lm_eval ls tasks` lists them, "
                f"and a task of your own is a .yaml file.{nearest_hint(unknown[0], self._manager.all_tasks)}"
            )
        self._loaded = [top for name in names for top in self._load(name)]

    def _load(self, name: str) -> list[Task | Group]:
        try:
            with without_download_counts():
                loaded = self._manager.load([name])
        except Exception as failure:  # each task's code, and `datasets`, raise their own kinds
            reason = str(failure).strip().partition("\n")[0][:300]
            raise DataError(
                f"--tasks: '{name}' couldn't be loaded ({type(failure).__name__}: {reason}). "
                "Check its definition, and that its data can be reached from here."
            ) from failure
        if unsafe := [key for key, task in loaded["tasks"].items() if getattr(task, "UNSAFE_CODE", False)]:
            raise ConfigError(
                f"--tasks: '{unsafe[0]}' runs the code that the model writes. "
                "Export the model, and run `lm_eval` on it in a sandbox."
            )
        members = {member for group in loaded["group_map"].values() for member in group}
        return [each for key, each in (loaded["groups"] | loaded["tasks"]).items() if key not in members]

    def run(self, scorer: Scorer, num_fewshot: int | None, limit: int | None) -> dict[str, dict[str, float]]:
        """Each task's metrics, on the first rank. Every rank must call this."""
        # The bootstrap would fork a pool, whose workers inherit Composer's SIGTERM handler and can hang.
        os.environ["DISABLE_MULTIPROC"] = "1"
        lm_eval.evaluator.get_git_commit_hash = str  # outside a repository, git would print an error
        with contextlib.redirect_stdout(sys.stderr):
            outcome = lm_eval.simple_evaluate(
                model=scorer,
                tasks=self._loaded,
                task_manager=self._manager,
                num_fewshot=num_fewshot,
                limit=limit,
                apply_chat_template=scorer.chat,
                bootstrap_iters=_BOOTSTRAP_DRAWS,
                log_samples=False,
            )
        # A metric's key is its name and its filter's, as in `acc,none`.
        return {
            task: {
                key.removesuffix(",none"): float(value)
                for key, value in values.items()
                if "," in key and not isinstance(value, str)
            }
            for task, values in (outcome["results"] if outcome else {}).items()
        }
