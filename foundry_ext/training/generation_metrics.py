"""Exact match and ROUGE in the evaluations of a run."""

from collections.abc import Sequence

from composer import Callback, Evaluator, Logger, State
from torchmetrics import MeanMetric

from foundry_ext.data.finetuning.rows import FinetuningRows
from foundry_ext.errors import ConfigError
from foundry_ext.evaluation import answers
from foundry_ext.parallel.ranks import Ranks
from foundry_ext.parallel.runtime import Runtime
from foundry_ext.training.resolve import ResolvedRun
from foundry_ext.training.run_folder import replace_file, run_dir_of


class GenerationMetrics(Callback):
    """Answers the prompts that an evaluator has just scored. It must come before what reads the metrics."""

    def __init__(self, run: ResolvedRun, runtime: Runtime, evaluators: Sequence[Evaluator]) -> None:
        self._labels = {evaluator.label for evaluator in evaluators if _has_pairs(evaluator)}
        if not self._labels:
            raise ConfigError(
                "eval_generate has no pairs to answer. Add an eval_loader with `name: finetuning`, "
                "or give such a train_loader a dataset.eval_fraction."
            )
        self._tokenizer, self._runtime = run.tokenizer, runtime
        self._batch_size = run.placement.eval_batch_size * runtime.devices_per_slice
        self._decoding = run.config.eval_max_new_tokens, run.config.eval_num_beams or 1
        self._folder = run_dir_of(run.config) / "predictions"
        self._ranks = Ranks()
        self._by_batch: list[list[answers.Pair]] = []

    def after_load(self, state: State, logger: Logger) -> None:
        """Declares the figures, so that a setting which names one can be checked before training."""
        for label in self._labels:
            for name in answers.METRICS:
                state.eval_metrics[label].setdefault(name, MeanMetric(sync_on_compute=False))

    def eval_start(self, state: State, logger: Logger) -> None:
        self._by_batch = []
        if state.dataloader_label in self._labels:
            for name in answers.METRICS:  # or Composer would try to update them from the logits
                state.eval_metrics[state.dataloader_label].pop(name, None)

    def eval_batch_start(self, state: State, logger: Logger) -> None:
        if state.dataloader_label in self._labels:
            self._by_batch.append(
                list(answers.pairs_in(state.batch, not state.model.config.is_encoder_decoder))
            )

    def eval_end(self, state: State, logger: Logger) -> None:
        label, runtime, ranks = state.dataloader_label, self._runtime, self._ranks
        if label not in self._labels or not (pairs := answers.gather_pairs(self._by_batch, runtime, ranks)):
            return
        made = answers.answer_prompts(
            state.model, self._tokenizer, runtime, ranks, pairs, self._batch_size, *self._decoding
        )

        def score() -> dict[str, float]:
            scores, predictions = answers.score_answers(made)
            replace_file(self._folder / f"{label.replace('/', '-')}.jsonl", predictions.decode())
            return scores

        scores = ranks.on_first(score)
        # Beside Composer's own metrics, metrics.jsonl, keep_best and early_stopper find them.
        for name, value in scores.items():
            metric = state.eval_metrics[label][name] = MeanMetric(sync_on_compute=False)
            metric.update(value)
            state.eval_metric_values[name] = metric.compute()


def _has_pairs(evaluator: Evaluator) -> bool:
    batches = getattr(evaluator.dataloader.dataloader, "dataset", None)
    return isinstance(getattr(batches, "examples", None), FinetuningRows)
