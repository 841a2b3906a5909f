"""Hand a model to lm-evaluation-harness."""

import logging
import os
from collections.abc import Callable, Sequence
from typing import Any
from unittest.mock import patch

import lm_eval
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from foundry_ext.data.sources.hub import without_download_counts
from foundry_ext.errors import ConfigError, DataError, nearest_hint
from foundry_ext.parallel.ranks import Ranks
from foundry_ext.parallel.runtime import AUTOCAST_DTYPES, Runtime


class _SharedRequests(HFLM):
    """Each rank builds every request and answers a share of them.

    The harness's own way deals out documents, and then draws other few-shot examples on each rank count.
    """

    def __init__(self, model: PreTrainedModel, ranks: Ranks, **settings: Any) -> None:
        # The harness ties the head to the embedding again, which would undo an adapter's own head.
        with patch.object(model, "tie_weights"):
            super().__init__(model, **settings)
        self._ranks = ranks

    def loglikelihood(self, requests: list[Instance], **_: Any) -> list[Any]:
        return self._share(super().loglikelihood, requests)

    def loglikelihood_rolling(self, requests: list[Instance], **_: Any) -> list[Any]:
        return self._share(super().loglikelihood_rolling, requests)

    def generate_until(self, requests: list[Instance], **_: Any) -> list[Any]:
        return self._share(super().generate_until, requests)

    def get_model_info(self) -> dict[str, Any]:
        return {}  # the harness would ask the hub about the model

    def _share(self, answer: Callable[..., list[Any]], requests: list[Instance]) -> list[Any]:
        ranks, size = self._ranks, -(-len(requests) // self._ranks.size)
        own = requests[ranks.rank * size : (ranks.rank + 1) * size]
        answers = answer(own, disable_tqdm=not ranks.is_first) if own else []
        return [each for part in ranks.gather(answers) for each in part]


class Tasks:
    """The harness's tasks by name, and tasks of the user's own as YAML files."""

    def __init__(self, names: Sequence[str]) -> None:
        """Checks the names and fetches the data, so that a mistake is found before a model is loaded."""
        # It warns that a model that is already built takes no loading arguments.
        logging.getLogger(HFLM.__module__).addFilter(lambda record: "not of type `str`" not in record.msg)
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

    def _load(self, name: str) -> list[Any]:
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

    def run(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        runtime: Runtime,
        ranks: Ranks,
        *,
        batch_size: int,
        max_seq_len: int | None,
        num_fewshot: int | None,
        limit: int | None,
        chat: bool,
    ) -> dict[str, dict[str, float]]:
        """Each task's metrics, on the first rank. Every rank must call this."""
        scorer = _SharedRequests(
            model,
            ranks,
            tokenizer=tokenizer,
            backend="seq2seq" if model.config.is_encoder_decoder else "causal",
            batch_size=batch_size,
            max_length=max_seq_len,
            mixed_precision_dtype=AUTOCAST_DTYPES.get(runtime.precision),
            softmax_dtype="float32",
        )
        outcome = lm_eval.simple_evaluate(
            model=scorer,
            tasks=self._loaded,
            task_manager=self._manager,
            num_fewshot=num_fewshot,
            limit=limit,
            apply_chat_template=chat,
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
