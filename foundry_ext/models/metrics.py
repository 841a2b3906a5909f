"""Composer's and Foundry's language metrics, under their own names, fed by the fused loss."""

import sys
from collections.abc import Sequence

import composer.metrics
from torch import Tensor
from torchmetrics import Metric

from foundry_ext import foundry

Number = Tensor | float
_IN_CONTEXT_METRICS = (
    "lm_accuracy",
    "lm_expected_calibration_error",
    "mc_expected_calibration_error",
    "mc_accuracy",
    "qa_accuracy",
)


class LanguageCrossEntropy(composer.metrics.LanguageCrossEntropy):
    def add(self, cross_entropy_sum: Number, correct: Number, count: Number) -> None:
        self.sum_loss += cross_entropy_sum
        self.total_items += int(count) if isinstance(count, float) else count.long()
        _mark_updated(self)


class LanguagePerplexity(LanguageCrossEntropy):
    def compute(self) -> Tensor:
        return super().compute().exp()


class MaskedAccuracy(composer.metrics.MaskedAccuracy):
    def add(self, cross_entropy_sum: Number, correct: Number, count: Number) -> None:
        self.correct += int(correct) if isinstance(correct, float) else correct.long()
        self.total += int(count) if isinstance(count, float) else count.long()
        _mark_updated(self)


class TokenAccuracy(MaskedAccuracy):
    """Foundry's name for the same figure on a causal model."""


SUMMED_METRICS = (LanguageCrossEntropy, MaskedAccuracy)


def _mark_updated(metric: Metric) -> None:
    metric._update_count += 1
    metric._computed = None


def build_metrics(is_causal: bool, additional: Sequence[str] | None) -> list[Metric]:
    metrics = [LanguageCrossEntropy(), LanguagePerplexity(), MaskedAccuracy()]
    if is_causal:
        metrics.append(TokenAccuracy())
    built_in = {type(metric).__name__ for metric in metrics}
    others = foundry.build_metrics(additional) if additional else []
    return metrics + [m for m in others if type(m).__name__ not in built_in]


def in_context_metrics() -> list[Metric]:
    # Only Foundry's tasks use these. If it isn't loaded there are none, and loading it takes seconds.
    return foundry.build_metrics(_IN_CONTEXT_METRICS) if sys.modules.get("llmfoundry") else []


def is_in_context(metric: Metric) -> bool:
    return any(base.__name__ == "InContextLearningMetric" for base in type(metric).__mro__)
