"""Composer's `HuggingFaceModel`, fitted to a forward pass that gives sums and not logits."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self

from composer.models import HuggingFaceModel, huggingface
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torchmetrics import Metric
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from foundry_ext.config.model import ModelOptions
from foundry_ext.errors import ConfigError
from foundry_ext.models import metrics
from foundry_ext.models.description import Batch
from foundry_ext.models.output import TERM, HeadOutput, loss_terms
from foundry_ext.models.own_modules import is_frozen, own_tensors, reading_own_modules
from foundry_ext.models.tokens import rows_needed
from foundry_ext.ops.loss.terms import IGNORE_INDEX, target_tokens


class ComposerLanguageModel(HuggingFaceModel):
    """The wrapper's metrics, evaluation and generation.

    Args:
        model: A transformers model, or peft's around one.
        tokenizer: Saved with the model.
        settings: The wrapper's options.
    """

    model: PreTrainedModel  # or peft's model around one
    unused_tokens: ClassVar[tuple[str, ...]] = ()  # in the family's tokenizer, but needing no embedding row
    mean_over = "tokens"  # what the terms of `loss` are means of: label "tokens", or "rows"
    batch_dependent_terms: ClassVar[tuple[str, ...]] = ()  # those that are no such mean, by design
    evaluates_loss = False  # set while an evaluation wants the terms of `loss` among the outputs

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        if cls.mean_over not in ("tokens", "rows"):
            raise ConfigError(f'{cls.__name__}.mean_over must be "tokens" or "rows", not {cls.mean_over!r}.')
        if "__init__" in vars(cls) and not cls.__module__.startswith("foundry_ext."):
            cls.__init__ = reading_own_modules(cls.__init__)  # type: ignore[method-assign]

    def __init__(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None, settings: ModelOptions
    ) -> None:
        self._built_with = settings
        is_causal = not model.config.is_encoder_decoder
        train_metrics = metrics.build_metrics(is_causal, settings.additional_train_metrics)
        with _telling_composer(is_causal):
            super().__init__(
                model,
                tokenizer,
                use_logits=True,
                metrics=train_metrics if settings.use_train_metrics else [],
                eval_metrics=metrics.build_metrics(is_causal, settings.additional_eval_metrics),
                shift_labels=is_causal,
                allow_embedding_resizing=settings.allow_embedding_resizing,
                should_save_peft_only=settings.state_dict_is_adapter_only,
            )

    @property
    def hf_model(self) -> PreTrainedModel:
        """The Hugging Face model, inside the PEFT wrapper if there is one."""
        return huggingface.maybe_get_underlying_model(self.model)

    @property
    def has_own_loss(self) -> bool:
        """Whether a user's subclass overrides `loss` or `forward`."""
        methods = (type(self).loss, type(self).forward)
        return not all(method.__module__.startswith("foundry_ext.") for method in methods)

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Where Composer keeps only an adapter, the modules that a subclass trains stay too."""
        state = super().state_dict(*args, **kwargs)
        if self.using_peft and self.should_save_peft_only:
            state |= {name: each.detach() for name, each in own_tensors(self, with_frozen=False).items()}
        return state

    def targets(self, batch: Batch) -> Tensor:
        """The token that each position should predict, or -100."""
        return target_tokens(batch, self.shift_labels)

    def train(self, mode: bool = True) -> Self:
        """A frozen module that a subclass added stays in evaluation mode: a teacher has no dropout."""
        super().train(mode)
        for child in self.children():
            if child is not self.model and is_frozen(child):
                child.eval()
        return self

    def _check_tokenizer_and_maybe_resize_embeddings(self, allow_embedding_resizing: bool) -> None:
        fits = (
            self.tokenizer is not None
            and rows_needed(self.tokenizer, self.unused_tokens) <= self.config.vocab_size
        )
        if allow_embedding_resizing or not fits:
            super()._check_tokenizer_and_maybe_resize_embeddings(allow_embedding_resizing)

    def eval_forward(self, batch: Batch, outputs: Any = None) -> Any:
        if batch.get("mode") is not None:  # an in-context task, which reads logits or generated text
            return super().eval_forward(batch, outputs)
        return self.with_terms(self(batch), batch) if outputs is None else outputs

    def with_terms(self, outputs: Any, batch: Batch) -> Any:
        """Under `evaluates_loss`, the outputs gain the terms of `loss`, and their weight as `size`."""
        if not self.evaluates_loss or not isinstance(outputs, HeadOutput) or "labels" not in batch:
            return outputs
        try:
            loss = self.loss(outputs, batch)
        except KeyError as error:  # as when a reward model is scored on plain text
            warnings.warn(
                f"The loss needs {error}, which this data lacks, so it isn't reported.", stacklevel=1
            )
            return outputs
        terms = loss_terms(loss)
        if isinstance(loss, Mapping) and loss.get("cross_entropy") is outputs["cross_entropy"]:
            del terms["cross_entropy"]  # a metric already, and a mean over tokens whatever `mean_over` says
        outputs.update({TERM + name: term for name, term in terms.items()})
        rows = (batch["labels"] != IGNORE_INDEX).any(1).sum()
        outputs["size"] = rows if self.mean_over == "rows" else outputs["count"] * 1
        return outputs

    def get_metrics(self, is_train: bool = False) -> dict[str, Metric]:
        own = super().get_metrics(is_train)
        if is_train or not self.shift_labels:
            return own
        return self._get_metric_dict(metrics.in_context_metrics()) | own

    def update_metric(self, batch: Batch, outputs: Any, metric: Metric) -> dict[str, object]:
        if batch.get("mode") is None and metrics.is_in_context(metric):
            return {}
        if isinstance(outputs, HeadOutput):
            if isinstance(metric, metrics.SUMMED_METRICS):
                sums = (outputs["cross_entropy"] * outputs["count"], outputs["correct"], outputs["count"])
                metric.add(*(value.detach().to(metric.device) for value in sums))
                return {}
            self.labels, outputs = self.targets(batch).contiguous(), outputs["logits"].detach()
        if isinstance(outputs, Tensor):
            outputs = outputs.to(metric.device)
        return super().update_metric(batch, outputs, metric)

    def generate(self, input_ids: Tensor, **kwargs: Any) -> Any:
        # Composer's callback leaves its prompts on the host when the model is on XLA.
        device = next(self.parameters()).device
        if device.type != "cpu":  # Parameters that are offloaded to the CPU don't say where inputs belong.
            input_ids, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to(device), (input_ids, kwargs))
        return super().generate(input_ids, **kwargs)


@contextlib.contextmanager
def _telling_composer(is_causal: bool) -> Iterator[None]:
    """To find that out itself, Composer would import every causal model in transformers, for seconds."""
    original = huggingface._is_registered_causal_lm
    huggingface._is_registered_causal_lm = lambda model: is_causal
    try:
        yield
    finally:
        huggingface._is_registered_causal_lm = original
