"""`foundry-ext eval`: score a saved model on text, on pairs and on lm-evaluation-harness's tasks."""

import itertools
import json
import math
import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from foundry_ext.checkpoint.live_run import base_model
from foundry_ext.commands import eval_data
from foundry_ext.commands.model_arguments import EvalOptions
from foundry_ext.commands.saved_model import SavedModel, open_model
from foundry_ext.config.hardware import DEVICE_TYPES
from foundry_ext.config.secret_patterns import hide_in_text
from foundry_ext.data.loaders import LoaderContext
from foundry_ext.errors import CheckpointError, ConfigError
from foundry_ext.evaluation import answers
from foundry_ext.evaluation.decoding import position_limit
from foundry_ext.evaluation.likelihood import Likelihood
from foundry_ext.evaluation.progress import with_progress
from foundry_ext.files import write_atomically
from foundry_ext.parallel.ranks import Ranks
from foundry_ext.parallel.runtime import Runtime
from foundry_ext.parallel.start import start_runtime
from foundry_ext.training.resolve import ResolvedRun

if TYPE_CHECKING:
    from foundry_ext.evaluation.harness import Tasks

_PUBLISHED_SEQ_LEN = 512  # for a model whose run isn't known
_TASK_BATCH_SIZE = 8  # the harness holds a batch's logits whole


def evaluate(options: EvalOptions) -> None:
    with open_model(options.model, options.trust_remote_code) as saved:
        run = saved.resolve(options.device, options.precision, to_generate=bool(options.tasks))
        runtime = start_runtime(run.config, run.placement)
        with runtime.supervise(), runtime.tuned():
            results = _Evaluation(options, saved, run, runtime).results()
    if runtime.is_main:
        print(_table(results))
        if options.output:
            _write(options.output, (json.dumps(_finite(results), indent=2) + "\n").encode())


class _Evaluation:
    def __init__(self, options: EvalOptions, saved: SavedModel, run: ResolvedRun, runtime: Runtime) -> None:
        self._options, self._saved, self._run, self._runtime = options, saved, run, runtime
        self._ranks = Ranks()
        if len(names := set(self._ranks.gather(saved.name))) > 1:
            raise CheckpointError(f"The ranks found {' and '.join(sorted(names))}. Name one checkpoint.")
        self._model = saved.build(run)
        self._is_causal = not self._model.config.is_encoder_decoder

    def results(self) -> dict[str, Any]:
        options, runtime, model = self._options, self._runtime, self._model
        results: dict[str, Any] = {"model": self._saved.name, "precision": runtime.precision}
        # Reading the data and the tasks finds most mistakes, so it comes before reading the weights.
        tasks = self._load_tasks() if options.tasks else None
        data = self._load_data() if options.has_data else None
        if runtime.ranks_take_own_batches:
            runtime.materialise(model, model)
        else:
            self._run.spec.parallelize_fn(model, runtime, self._run.config)
        if data:
            results |= self._score(data)
        if tasks:
            results["tasks"] = tasks.run(
                base_model(model),
                self._run.tokenizer,
                runtime,
                self._ranks,
                batch_size=options.batch_size or _TASK_BATCH_SIZE,
                max_seq_len=options.max_seq_len,
                num_fewshot=options.num_fewshot,
                limit=options.limit,
                chat=options.chat,
            )
        return results

    def _load_tasks(self) -> "Tasks":
        from foundry_ext.evaluation.harness import Tasks

        if self._options.chat and not self._run.tokenizer.chat_template:
            raise ConfigError(
                f"The tokenizer of {self._options.model} has no chat template. Leave out --chat."
            )
        return Tasks(self._options.tasks)

    def _load_data(self) -> "_Data":
        options, runtime = self._options, self._runtime
        trained = self._saved.trained_with.get("train_loader") or {}
        section = eval_data.loader_section(options.data, options.overrides, trained, self._is_causal)
        has_pairs = section.name == "finetuning"
        if options.max_new_tokens and not has_pairs:
            raise ConfigError("--max_new_tokens is for pairs, and this data is read as text. Leave it out.")
        length = self._max_seq_len(section.dataset.get("max_seq_len"))
        rows = options.batch_size or max(DEVICE_TYPES[runtime.device_type].microbatch_tokens // length, 1)
        # Foundry's loader would repeat examples to fill the last batch, so its batches are dealt out here.
        rank, size = runtime.data_rank, runtime.data_size
        is_ours = section.options is not None
        context = LoaderContext(
            batch_size=min(rows, options.limit or rows) * runtime.devices_per_slice,
            data_rank=rank if is_ours else 0,
            data_size=size if is_ours else 1,
            is_train=False,
            is_encoder_decoder=not self._is_causal,
            max_seq_len=length,
        )
        loader = self._run.build_loader(section, context).dataloader
        if not is_ours:
            own = itertools.islice(loader, rank, None, size)
            loader = [{name: each[name] for name in each if isinstance(each[name], Tensor)} for each in own]
        return _Data(loader, context, section.name, has_pairs)

    def _max_seq_len(self, from_override: int | None) -> int:
        if from_override and self._options.max_seq_len:
            raise ConfigError("Give --max_seq_len or dataset.max_seq_len, not both.")
        config, trained = self._model.config, self._saved.trained_with
        limit = position_limit(config)
        length = (
            self._options.max_seq_len
            or from_override
            or ((trained.get("train_loader") or {}).get("dataset") or {}).get("max_seq_len")
            or trained.get("max_seq_len")
            or min(_PUBLISHED_SEQ_LEN, limit or _PUBLISHED_SEQ_LEN)
        )
        if limit and length > limit:
            message = f"Rows of {length:,} tokens are longer than the model's {limit:,} positions"
            if not hasattr(config, "rope_theta"):
                raise ConfigError(f"{message}. Lower --max_seq_len.")
            warnings.warn(f"{message}, so the scores measure how it extrapolates.", stacklevel=1)
        return length

    def _score(self, data: "_Data") -> dict[str, Any]:
        options, runtime, ranks, tokenizer = self._options, self._runtime, self._ranks, self._run.tokenizer
        rows, count = data.context.batch_size, len(data.loader)
        if options.limit:
            count = min(count, math.ceil(options.limit / (rows * runtime.data_size)))
        likelihood = Likelihood(self._model, runtime, self._is_causal)
        by_batch = []
        batches = eval_data.first_rows(data.loader, options.limit, rows, runtime)
        for batch in with_progress(batches, count, "Scoring"):
            takes_any_shape = runtime.generates_with_cache
            likelihood.add(eval_data.without_padding(batch, self._is_causal) if takes_any_shape else batch)
            if data.has_pairs:
                by_batch.append(list(answers.pairs_in(batch, self._is_causal)))
        results: dict[str, Any] = {
            "data": ", ".join(map(hide_in_text, options.data or options.overrides[:1])),
            "objective": data.objective,
            "max_seq_len": data.context.max_seq_len,
            **likelihood.results(tokenizer, ranks),
        }
        if not data.has_pairs:
            return results

        pairs = answers.gather_pairs(by_batch, runtime, ranks)
        made = answers.answer_prompts(
            self._model, tokenizer, runtime, ranks, pairs, rows, options.max_new_tokens
        )
        if runtime.is_main:
            scores, predictions = answers.score_answers(made)
            path = _predictions_file(options.output)
            _write(path, predictions)
            cut_short = sum(answer.cut_short for answer in made)
            results |= {"examples": len(made), **scores, "cut_short": cut_short, "predictions": str(path)}
        return results


@dataclass(frozen=True)
class _Data:
    loader: Any
    context: LoaderContext
    objective: str
    has_pairs: bool


def _predictions_file(output: Path | None) -> Path:
    """Beside the output; without one, in this folder under a name that is free."""
    if output:
        return output.with_suffix(".predictions.jsonl")
    names = (f"predictions{f'-{number}' * (number > 1)}.jsonl" for number in itertools.count(1))
    return next(Path(name) for name in names if not os.path.lexists(name))


def _write(path: Path, content: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content)
    except OSError as error:
        raise ConfigError(
            f"Can't write {path}: {error.strerror}. Name another place with --output."
        ) from None


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, Mapping):
        return {key: _finite(each) for key, each in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _table(results: Mapping[str, Any]) -> str:
    def shown(value: object) -> str:
        if isinstance(value, float):
            return f"{value:,.4f}" if abs(value) < 1e9 else f"{value:.4e}"
        return f"{value:,}" if isinstance(value, int) else str(value)

    rows = [(name, shown(value)) for name, value in results.items() if name != "tasks"]
    for task, values in results.get("tasks", {}).items():
        for key, value in values.items():
            metric, comma, task_filter = key.partition(",")
            if not metric.endswith("_stderr"):
                error = values.get(f"{metric}_stderr{comma}{task_filter}")
                rows.append((f"{task} {key}", shown(value) + ("" if error is None else f" ± {shown(error)}")))
    width = max(len(name) for name, _ in rows)
    return "\n".join(f"{name:<{width}}  {value}" for name, value in rows)
