"""The ComposerModel that every family's wrapper derives from."""

import dataclasses
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar, Self
from unittest.mock import patch

import torch
from composer.models import HuggingFaceModel
from composer.models.huggingface import maybe_get_underlying_model
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.utils._pytree import tree_map_only
from torchmetrics import Metric
from transformers import PretrainedConfig, PreTrainedModel

from foundry_ext.attention.backbone import backbone_of
from foundry_ext.config.model import ModelOptions
from foundry_ext.config.sections import plain_copy
from foundry_ext.errors import ConfigError
from foundry_ext.models import head, metrics, objective
from foundry_ext.models.building import add_weights, build_empty_model
from foundry_ext.models.experts import Balancing, run_idle_experts
from foundry_ext.models.flops import FlopRate, decoder_flop_rates
from foundry_ext.models.fsdp1 import describe_to_fsdp1
from foundry_ext.models.hf_config import build_config, find_flavor, initial_std
from foundry_ext.models.output import HeadOutput
from foundry_ext.models.structure import find_block_lists, linear_weights_in_blocks
from foundry_ext.models.tokens import rows_needed
from foundry_ext.models.weights import InitialWeight, Weights
from foundry_ext.ops.loss.fused import HeadLoss
from foundry_ext.ops.loss.terms import target_tokens
from foundry_ext.ops.loss.tied import sharing_gradient
from foundry_ext.spec import BaseModelArgs

Batch = Mapping[str, Any]
_OPTIONS_FOR_BUILDING = set(ModelOptions.model_fields) - {
    "z_loss",
    "use_train_metrics",
    "additional_train_metrics",
    "additional_eval_metrics",
    "allow_embedding_resizing",
    "should_save_peft_only",
}


class HuggingFaceModelWithZLoss(HuggingFaceModel):
    """A Hugging Face language model trained with a fused head, cross-entropy and z-loss.

    Build it from a `model` section, from the same options as keywords, or around a model of your own.
    As it stands it suits decoders laid out like Llama; a subclass says what is special about its family.
    """

    model_types: ClassVar[tuple[str, ...]] = ()  # the configs it takes; empty takes any
    flavors: ClassVar[Mapping[str, BaseModelArgs]] = {}
    Options: ClassVar[type[ModelOptions]] = ModelOptions  # subclass it to declare more, in `self.options`
    overflows_in_fp16: ClassVar[bool] = False
    unused_tokens: ClassVar[tuple[str, ...]] = ()  # in the family's tokenizer, but needing no embedding row
    tensor_plan: ClassVar[Mapping[str, str]] = {
        "self_attn.q_proj": "colwise",
        "self_attn.k_proj": "colwise",
        "self_attn.v_proj": "colwise",
        "self_attn.o_proj": "rowwise",
        "mlp.gate_proj": "colwise",
        "mlp.up_proj": "colwise",
        "mlp.down_proj": "rowwise",
    }

    def __init__(self, om_model_config: Any = None, tokenizer: Any = None, **options: Any) -> None:
        model = options.pop("model", None)
        if isinstance(om_model_config, nn.Module):
            model, om_model_config = om_model_config, None
        given = {**plain_copy(om_model_config or {}), **plain_copy(options)}
        flavor = given.pop("flavor") if isinstance(given.get("flavor"), BaseModelArgs) else None
        settings = self.Options.parse(given)
        self.options = getattr(self, "options", settings)  # a subclass may have its own use for the name
        if model is None:
            flavor = find_flavor(settings.flavor, self.flavors) if settings.flavor else flavor
            config, vocab_size = build_config(settings, flavor, tokenizer, type(self))
            model = build_empty_model(config, settings, tokenizer)
            self.config = model.config  # for initial_weight and transform_model
            draw = self._weight_drawer(model)
            if settings.mimetic_init:
                draw = self._mimetic(draw)
            model, weights = add_weights(model, settings, vocab_size, draw, self.transform_model)
        elif unusable := settings.model_fields_set & _OPTIONS_FOR_BUILDING:
            raise ConfigError(f"{', '.join(sorted(unusable))} can't apply to a model that is already built.")
        else:
            weights = Weights()
            if model.get_output_embeddings().weight is not model.get_input_embeddings().weight:
                # transformers calls every T5 tied, and would tie this one as soon as it is resized.
                model.config.tie_word_embeddings = False

        is_causal = not model.config.is_encoder_decoder
        train_metrics = metrics.build_metrics(is_causal, settings.additional_train_metrics)
        # To learn this, Composer would import every causal model in transformers, which takes seconds.
        with patch("composer.models.huggingface._is_registered_causal_lm", lambda _: is_causal):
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
        self.z_loss = settings.z_loss
        self.weights = weights
        self.token_share = head.TokenShare()
        # Counted now, while this process still sees the whole structure.
        self.n_total_params = sum(parameter.numel() for parameter in self.parameters())
        self._flop_rates = self._count_flop_rates()
        self._balancing = Balancing.of(self.hf_model)
        run_idle_experts(self.hf_model)
        base = HuggingFaceModelWithZLoss
        has_own_loss = type(self).loss is not base.loss or type(self).forward is not base.forward
        objective.check_objective(self.hf_model, only_warn=has_own_loss)
        self.fuses_head = objective.head_is_plain(self)
        describe_to_fsdp1(self.model, weights)

    @classmethod
    def from_model_args(cls, args: BaseModelArgs) -> Self:
        options = dict(args.options)
        if args.hf_config:
            cls.Options.parse(options)  # now, while `flavor` is still a name that the checks can read
            options["flavor"] = dataclasses.replace(args, tokenizer=None)
        # Some layouts build twice. The modules that a subclass adds must start alike on all of them.
        with torch.random.fork_rng(devices=[]):
            return cls(tokenizer=args.tokenizer, **options)

    def _weight_drawer(self, model: PreTrainedModel) -> InitialWeight:
        return self.initial_weight

    def _mimetic(self, usual: InitialWeight) -> InitialWeight:
        raise ConfigError(f"model.mimetic_init is for T5 and its kin, not {type(self).__name__}. Remove it.")

    def __setattr__(self, name: str, value: Any) -> None:
        """A wrapper inside this one, such as a teacher, is materialised along with it."""
        super().__setattr__(name, value)
        for inner in value.modules() if isinstance(value, nn.Module) and "weights" in vars(self) else ():
            if isinstance(inner, HuggingFaceModelWithZLoss):
                self.weights.pending |= inner.weights.pending
                inner.weights = self.weights

    def train(self, mode: bool = True) -> Self:
        """A frozen module that a subclass added stays in evaluation mode: a teacher has no dropout."""
        super().train(mode)
        for child in self.children():
            if child is not self.model and {each.requires_grad for each in child.parameters()} == {False}:
                child.eval()
        return self

    def _check_tokenizer_and_maybe_resize_embeddings(self, allow_embedding_resizing: bool) -> None:
        if (
            self.tokenizer is None
            or allow_embedding_resizing
            or (rows_needed(self.tokenizer, self.unused_tokens) > self.config.vocab_size)
        ):
            super()._check_tokenizer_and_maybe_resize_embeddings(allow_embedding_resizing)

    # What a subclass may override.

    @classmethod
    def correct_config(cls, config: PretrainedConfig) -> None:
        """Mend or refuse the config before the model is built. It has its overrides, and keeps them."""

    def transform_model(self, model: PreTrainedModel) -> PreTrainedModel:
        """Change the model before LoRA is added and before it is sharded."""
        return model

    def initial_weight(self, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
        """A parameter's first value when training from scratch. Draw only from `generator`."""
        if len(shape) > 1:
            return torch.empty(shape).normal_(std=initial_std(self.config), generator=generator)
        return torch.zeros(shape) if name.endswith("bias") else torch.ones(shape)

    def hidden_matrices(self) -> list[nn.Parameter]:
        """The parameters that `muon` orthogonalises. The others take AdamW."""
        return linear_weights_in_blocks(self.hf_model)

    def hidden_states(self, batch: Batch) -> Tensor:
        """The head's input."""
        return backbone_of(self.hf_model)(**self._model_inputs(batch), return_dict=True).last_hidden_state

    def loss(self, outputs: HeadOutput, batch: Batch) -> dict[str, Tensor]:
        """Means over this batch's label tokens. `total` is minimised, and every term is logged."""
        terms = ("cross_entropy", "z_loss", "load_balancing")
        return {"total": outputs["loss"], **{name: outputs[name] for name in terms if name in outputs}}

    # The forward pass.

    @property
    def hf_model(self) -> PreTrainedModel:
        """The Hugging Face model, inside the PEFT wrapper if there is one."""
        return maybe_get_underlying_model(self.model)

    @property
    def _softcap(self) -> float | None:
        return getattr(self.config, "final_logit_softcapping", None)

    def targets(self, batch: Batch) -> Tensor:
        """The token that each position should predict, or -100."""
        return target_tokens(batch, self.shift_labels)

    def forward(self, batch: Batch) -> HeadOutput:
        device_type = batch["input_ids"].device.type
        if torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type) == torch.float16:
            self.warn_about_fp16()
        if self._balancing is None:
            return self._score(batch)
        with self._balancing.recording(self.hf_model) as router_logits:
            outputs = self._score(batch)
        if "loss" in outputs:
            outputs["load_balancing"] = self._balancing.loss(router_logits, batch.get("attention_mask"))
            outputs["loss"] = outputs["loss"] + outputs["load_balancing"]
        return outputs

    def _score(self, batch: Batch) -> HeadOutput:
        # FSDP1 gathers the head only inside the model's own forward.
        if self.fuses_head and not isinstance(self.model, FullyShardedDataParallel):
            with sharing_gradient(self.hf_model.get_output_embeddings().weight, self.model) as weight:
                hidden = self.token_share.hidden_states(self.hidden_states, batch)
            return self._score_hidden(hidden, weight, batch)
        fields = {"logits": self.model(**self._model_inputs(batch), return_dict=True).logits}
        if "labels" in batch:
            fields |= _means(head.loss_from_logits(fields["logits"], self.targets(batch), self.z_loss))
        return HeadOutput(fields)

    def _score_hidden(self, hidden: Tensor, weight: Tensor, batch: Batch) -> HeadOutput:
        """The head and the loss, without ever holding all the logits."""
        output_head = self.hf_model.get_output_embeddings()
        join = self.token_share.joiner(batch)
        fields = {"hidden_part" if join else "hidden": hidden}
        if "labels" in batch:
            targets = self.token_share.targets(self.targets(batch))
            sums = head.fused_loss(hidden, weight, output_head.bias, targets, self.z_loss, self._softcap)
            fields |= _means(self.token_share.add_up(sums))
        return HeadOutput(fields, partial(head.whole_logits, output_head, self._softcap), join)

    def _model_inputs(self, batch: Batch) -> dict[str, Any]:
        return objective.model_inputs(self.hf_model, batch)

    def warn_about_fp16(self) -> None:
        if self.overflows_in_fp16:
            name = type(self.hf_model).__name__
            warnings.warn(
                f"{name} overflows in fp16, giving NaN losses. Use precision: amp_bf16.", stacklevel=1
            )

    # Evaluation.

    def eval_forward(self, batch: Any, outputs: Any = None) -> Any:
        if batch.get("mode") is not None:  # an in-context task, which reads logits or generated text
            return super().eval_forward(batch, outputs)
        return self(batch) if outputs is None else outputs

    def get_metrics(self, is_train: bool = False) -> dict[str, Metric]:
        own = super().get_metrics(is_train)
        if is_train or not self.shift_labels:
            return own
        return self._get_metric_dict(metrics.in_context_metrics()) | own

    def update_metric(self, batch: Any, outputs: Any, metric: Metric) -> dict[str, Any]:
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

    # For parallelism and for speed reports.

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """As `nn.Module.to`, and materialises a model built on meta: a plain Trainer calls this."""
        device = torch._C._nn._parse_to(*args, **kwargs)[0]
        if self.weights.pending and device is not None and device.type != "meta":
            self.weights.fill(self, device)
        return super().to(*args, **kwargs)

    def block_lists(self) -> list[nn.ModuleList]:
        return find_block_lists(self.hf_model)

    def head_counts(self) -> dict[str, int]:
        """What tensor parallelism must divide, by the config's name for it."""
        names = ("num_attention_heads", "num_key_value_heads")
        counts = {
            self.config.attribute_map.get(name, name): getattr(self.config, name, None) for name in names
        }
        return {name: count for name, count in counts.items() if count}

    def split_refusals(self) -> dict[str, str]:
        """By axis of `parallelism`, why this model can't be split along it."""
        reason = "its load-balancing loss needs the routing of every layer and token in one place"
        return dict.fromkeys(("pipeline", "context"), reason) if self._balancing else {}

    def flops_by_part(self, input_len: int, target_len: int) -> dict[str, int]:
        """Forward and backward FLOPs of one row. A decoder-only model's targets are its inputs."""
        return {part: rate.flops(input_len, target_len) for part, rate in self._flop_rates.items()}

    def flops_per_batch(self, batch: Batch) -> int:
        rows, input_len = batch["input_ids"].shape
        return rows * sum(self.flops_by_part(input_len, batch["labels"].shape[1]).values())

    def _count_flop_rates(self) -> dict[str, FlopRate]:
        return decoder_flop_rates(self.hf_model)


def _means(sums: HeadLoss) -> dict[str, Tensor]:
    count = sums.count.clamp(min=1)  # a batch without labels has a loss of zero, not NaN
    return {
        "loss": sums.total / count,
        "cross_entropy": sums.cross_entropy / count,
        "z_loss": sums.z_loss / count,
        "correct": sums.correct,
        "count": sums.count,
    }
