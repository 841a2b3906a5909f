"""The ComposerModel that every family's wrapper derives from."""

import dataclasses
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from foundry_ext.attention.backbone import backbone_of
from foundry_ext.attention.blockwise import is_adapted
from foundry_ext.attention.select import set_backend
from foundry_ext.config.model import ModelOptions
from foundry_ext.config.sections import plain_copy
from foundry_ext.errors import ConfigError
from foundry_ext.models import head, objective
from foundry_ext.models.building import add_weights, build_empty_model
from foundry_ext.models.composer_model import ComposerLanguageModel
from foundry_ext.models.configs import first_layer_config
from foundry_ext.models.description import Batch, DescribesItself, ModelDescription
from foundry_ext.models.experts import Balancing, run_idle_experts
from foundry_ext.models.family_init import FamilyInit
from foundry_ext.models.flops import FlopRate, decoder_flop_rates
from foundry_ext.models.hf_config import build_config, find_flavor, initial_std
from foundry_ext.models.output import HeadOutput
from foundry_ext.models.structure import find_block_lists, matrices_in_blocks
from foundry_ext.models.weights import InitialWeight, Weights, describe_to_fsdp1
from foundry_ext.ops.loss.terms import IGNORE_INDEX, ChoosePartition, unpartitioned
from foundry_ext.ops.loss.tied import sharing_gradient
from foundry_ext.spec import BaseModelArgs

_OPTIONS_FOR_BUILDING = set(ModelOptions.model_fields) - {
    "z_loss",
    "use_train_metrics",
    "additional_train_metrics",
    "additional_eval_metrics",
    "allow_embedding_resizing",
    "should_save_peft_only",
}


class HuggingFaceModelWithZLoss(ComposerLanguageModel, DescribesItself):
    """A Hugging Face language model trained with a fused head, cross-entropy and z-loss.

    As it stands it suits decoders laid out like Llama; a subclass says what is special about its family.

    Args:
        om_model_config: A YAML's `model` section, or a transformers model that is already built.
        tokenizer: Gives the special tokens' ids, and is saved with the model.
        **options: Keys of the `model` section, which win over those in `om_model_config`.
    """

    model_types: ClassVar[tuple[str, ...]] = ()  # the configs it takes; empty takes any
    # The types whose head, loss and first values the class declares. Any other is tried as it is built.
    tested_model_types: ClassVar[tuple[str, ...]] = ()
    flavors: ClassVar[Mapping[str, BaseModelArgs]] = {}
    Options: ClassVar[type[ModelOptions]] = ModelOptions  # subclass it to declare more, in `self.options`
    overflows_in_fp16: ClassVar[bool] = False
    tensor_plan: ClassVar[Mapping[str, str]] = {
        "self_attn.q_proj": "colwise",
        "self_attn.k_proj": "colwise",
        "self_attn.v_proj": "colwise",
        "self_attn.o_proj": "rowwise",
        "mlp.gate_proj": "colwise",
        "mlp.up_proj": "colwise",
        "mlp.down_proj": "rowwise",
    }

    def __init__(
        self, om_model_config: Any = None, tokenizer: PreTrainedTokenizerBase | None = None, **options: Any
    ) -> None:
        model = options.pop("model", None)
        if isinstance(om_model_config, nn.Module):
            model, om_model_config = om_model_config, None
        given = {**plain_copy(om_model_config or {}), **plain_copy(options)}
        flavor = given.pop("flavor") if isinstance(given.get("flavor"), BaseModelArgs) else None
        settings = self.Options.parse(given)
        self.options = getattr(self, "options", settings)  # a subclass may have its own use for the name
        self._family_init: FamilyInit | None = None
        if model is None:
            flavor = find_flavor(settings.flavor, self.flavors) if settings.flavor else flavor
            config, vocab_size = build_config(settings, flavor, tokenizer, type(self))
            model = build_empty_model(config, settings, tokenizer)
            self._prepare_model(model)
            self.config = model.config  # for initial_weight and transform_model
            if config.model_type not in self.tested_model_types:
                self._family_init = FamilyInit(model, torch.initial_seed())
            draw: InitialWeight = self.initial_weight
            if settings.mimetic_init:
                draw = self._mimetic(draw)
            model, weights = add_weights(model, settings, vocab_size, draw, self.transform_model)
        elif unusable := settings.model_fields_set & _OPTIONS_FOR_BUILDING:
            raise ConfigError(f"{', '.join(sorted(unusable))} can't apply to a model that is already built.")
        else:
            weights = Weights()
            self._prepare_model(model)
            tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
            if model.get_output_embeddings().weight not in tables:
                # transformers calls every T5 tied, and would tie this one as soon as it is resized.
                model.config.tie_word_embeddings = False

        super().__init__(model, tokenizer, settings)
        self.z_loss = settings.z_loss
        self.weights = weights
        # How devices share the head's work. Context parallelism replaces the first, and XLA the second.
        self.token_share = head.TokenShare()
        self.loss_partition: ChoosePartition = unpartitioned
        # Counted now, while this process still sees the whole structure.
        self.n_total_params = sum(parameter.numel() for parameter in self.parameters())
        self._flop_rates = self._count_flop_rates()
        self._balancing = Balancing.of(self.hf_model)
        run_idle_experts(self.hf_model)
        self._parameters_as_built = {
            name: each.requires_grad for name, each in self.named_parameters(remove_duplicate=False)
        }
        comparison = self._check_objective(settings.init_device)
        self.fuses_head = self._check_head(comparison.has_linear_head)
        self._packs_exactly = comparison.keeps_documents_apart
        describe_to_fsdp1(self.model, weights)

    @classmethod
    def from_model_args(cls, args: BaseModelArgs) -> Self:
        """Build it as a run does.

        Args:
            args: The flavor's config, if there is one, with the run's options and tokenizer.
        """
        options = dict(args.options)
        if args.hf_config:
            cls.Options.parse(options)  # now, while `flavor` is still a name that the checks can read
            options["flavor"] = dataclasses.replace(args, tokenizer=None)
        # Some layouts build twice. The modules that a subclass adds must start alike on all of them.
        with torch.random.fork_rng(devices=[]):
            return cls(tokenizer=args.tokenizer, **options)

    def _check_objective(self, init_device: str) -> objective.Comparison:
        """Refuse a model that this class would train wrongly."""
        model, cls, base = self.hf_model, type(self), HuggingFaceModelWithZLoss
        is_stock = type(model).__module__.startswith("transformers.")
        if is_stock and self.config.model_type in self.tested_model_types:
            return objective.Comparison()
        comparison = objective.compare(model, init_device)
        if is_adapted(model) and not comparison.takes_our_masks:
            set_backend(model, objective.own_backend(model))
        name, difference = type(model).__name__, comparison.difference
        if difference and cls.loss is base.loss and cls.forward is base.forward:
            raise ConfigError(
                f"{name} {difference}, so this wrapper would train it wrongly. Use Foundry's own "
                "hf_causal_lm, or a subclass that overrides `loss`."
            )
        if difference:
            warnings.warn(f"{name} {difference}. Your subclass's loss must see to that.", stacklevel=3)
        return comparison

    def _check_head(self, has_linear_head: bool) -> bool:
        """Whether the fused loss may stand in for the head, given what the model's own code does."""
        if type(self.hf_model.get_output_embeddings()) is not nn.Linear:  # as with LoRA on the head
            has_linear_head = False
        elif not type(self).hidden_states.__module__.startswith("foundry_ext."):
            self._check_own_hidden_states()
            has_linear_head = True
        if not has_linear_head:
            warnings.warn(
                f"{type(self.hf_model).__name__}'s logits aren't a linear layer on `hidden_states`, so the "
                "loss is computed from the model's own whole logits. That needs more memory.",
                stacklevel=3,
            )
        return has_linear_head

    @torch.no_grad()
    def _check_own_hidden_states(self) -> None:
        """An export has only the transformers model, so it must compute what a subclass's override does."""
        tokens = torch.arange(8).unsqueeze(0)
        batch = {"input_ids": tokens}
        if self.config.is_encoder_decoder:
            batch["decoder_input_ids"] = tokens.flip(1)
        model = self.model
        try:
            with torch.random.fork_rng(devices=[]):
                self.model = objective.wide_miniature(self.hf_model)
                logits = self.model(**batch, use_cache=False).logits
                is_right = objective.gives_logits(self.model, self.hidden_states(batch), logits)
        finally:
            self.model = model
        if not is_right:
            raise ConfigError(
                f"{type(self).__name__}.hidden_states doesn't give what {type(self.hf_model).__name__}'s "
                "head takes, so an export would compute other logits. Mend it, or remove it."
            )

    def _prepare_model(self, model: PreTrainedModel) -> None:
        """What a family changes in transformers' modules, before they have weights or adapters."""

    def _mimetic(self, usual: InitialWeight) -> InitialWeight:
        raise ConfigError(f"model.mimetic_init is for T5 and its kin, not {type(self).__name__}. Remove it.")

    def __setattr__(self, name: str, value: Any) -> None:
        """A wrapper inside this one, such as a teacher, is materialised along with it."""
        super().__setattr__(name, value)
        is_built = "weights" in vars(self)
        if not is_built or not isinstance(value, nn.Module):
            return
        for inner in value.modules():
            if isinstance(inner, HuggingFaceModelWithZLoss):
                self.weights.pending |= inner.weights.pending
                inner.weights = self.weights

    # What a subclass may override.

    @classmethod
    def correct_config(cls, config: PreTrainedConfig) -> None:
        """Mend or refuse the config before the model is built.

        Args:
            config: To change in place. It has its overrides, and what they set stays.
        """

    def transform_model(self, model: PreTrainedModel) -> PreTrainedModel:
        """Change the model before LoRA is added and before it is sharded, and return it.

        Args:
            model: Under `init_device: meta` or `mixed`, its weights have no values yet.
        """
        return model

    def initial_weight(self, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
        """A parameter's first value when training from scratch, on the CPU.

        Args:
            name: Its name in the transformers model.
            shape: The whole shape, however it will be sharded.
            generator: Draw only from this, so that every layout starts alike.
        """
        if self._family_init and name in self._family_init.names:
            return self._family_init.value(name, shape)
        if len(shape) > 1:
            return torch.empty(shape).normal_(std=initial_std(self.config), generator=generator)
        return torch.zeros(shape) if name.endswith("bias") else torch.ones(shape)

    def hidden_matrices(self) -> list[nn.Parameter]:
        """The parameters that `muon` orthogonalises. The others take AdamW."""
        return matrices_in_blocks(self.hf_model)

    def hidden_states(self, batch: Batch) -> Tensor:
        """The head's input, as [rows, positions, width].

        Args:
            batch: Has `input_ids`, and perhaps masks, `sequence_id` and `labels`.
        """
        return backbone_of(self.hf_model)(**self._model_inputs(batch), return_dict=True).last_hidden_state

    def loss(self, outputs: HeadOutput, batch: Batch) -> dict[str, Tensor]:
        """Means over what `mean_over` names. `total` is minimised, and every term is logged.

        Args:
            outputs: What `forward` gave for the batch.
            batch: One microbatch. `self.targets(batch)` lines its labels up with the outputs.
        """
        terms = ("cross_entropy", "z_loss", "load_balancing")
        return {"total": outputs["loss"], **{name: outputs[name] for name in terms if name in outputs}}

    # The forward pass.

    def forward(self, batch: Batch) -> HeadOutput:
        """Score a batch.

        Args:
            batch: Has `input_ids`, and perhaps masks and `sequence_id`. Without `labels` there is no loss.
        """
        device_type = batch["input_ids"].device.type
        if torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type) == torch.float16:
            self.check_fp16()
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
            fields |= head.means(head.loss_from_logits(fields["logits"], self.targets(batch), self.z_loss))
        return HeadOutput(fields)

    def _score_hidden(self, hidden: Tensor, weight: Tensor, batch: Batch) -> HeadOutput:
        """The head and the loss, without ever holding all the logits."""
        output_head, softcap = self.hf_model.get_output_embeddings(), head.softcap_of(self.config)
        join = self.token_share.joiner(batch)
        logits_of = partial(head.whole_logits, output_head, softcap)
        may_skip_head = self.has_own_loss and torch.is_grad_enabled()
        if may_skip_head and not hidden.requires_grad:
            hidden = hidden.detach().requires_grad_()  # or FSDP2 would miss a head's backward pass
        fields = {"hidden_part" if join else "hidden": hidden}
        if "labels" not in batch:
            return HeadOutput(fields, logits_of, join)
        whole_targets = self.targets(batch)

        def score() -> dict[str, Tensor]:
            targets = self.token_share.targets(whole_targets)
            sums = head.fused_loss(
                hidden, weight, output_head.bias, targets, self.z_loss, softcap, self.loss_partition
            )
            return head.means(self.token_share.add_up(sums))

        # A subclass's own `forward` may copy the outputs, and with them only what has been computed.
        if may_skip_head and type(self).forward is HuggingFaceModelWithZLoss.forward:
            fields["count"] = (whole_targets != IGNORE_INDEX).sum().float()
            return HeadOutput(fields, logits_of, join, score)
        return HeadOutput(fields | score(), logits_of, join)

    def _model_inputs(self, batch: Batch) -> dict[str, object]:
        if batch.get("sequence_id") is not None and not self._packs_exactly:
            raise ConfigError(
                f"{type(self.hf_model).__name__} can't keep packed documents apart: it gives them other "
                "logits than alone. Turn off dataset.mask_documents, or remove sequence_id from the batches."
            )
        return objective.model_inputs(self.hf_model, batch)

    def check_fp16(self) -> None:
        """Refuse float16 for a family that overflows in it."""
        if self.overflows_in_fp16:
            name = type(self.hf_model).__name__
            raise ConfigError(
                f"{name} overflows in fp16, giving NaN losses. Use precision: amp_bf16 or fp32."
            )

    # For parallelism and for speed reports.

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """As `nn.Module.to`, and materialises a model built on meta: a plain Trainer calls this."""
        device = torch._C._nn._parse_to(*args, **kwargs)[0]
        if self.weights.pending and device is not None and device.type != "meta":
            self.weights.fill(self, device)
        return super().to(*args, **kwargs)

    def describe(self) -> ModelDescription:
        return ModelDescription(
            network=self.hf_model,
            config=self.config,
            block_lists=self.block_lists(),
            hidden_matrices=self.hidden_matrices,
            targets=self.targets,
            flops_per_batch=self.flops_per_batch,
            weights=self.weights,
            fuses_head=self.fuses_head,
            tensor_plan=self.tensor_plan,
            head_counts=self.head_counts(),
            split_refusals=self.split_refusals(),
            has_own_loss=self.has_own_loss,
            mean_over=self.mean_over,
            parameters_as_built=self._parameters_as_built,
        )

    def block_lists(self) -> list[nn.ModuleList]:
        """A decoder's layers, or an encoder's and then a decoder's."""
        return find_block_lists(self.hf_model)

    def head_counts(self) -> dict[str, int]:
        """What tensor parallelism must divide, by the config's name for it."""
        config = first_layer_config(self.config)
        names = [
            config.attribute_map.get(name, name) for name in ("num_attention_heads", "num_key_value_heads")
        ]
        return {name: count for name in names if (count := getattr(config, name, None))}

    def split_refusals(self) -> dict[str, str]:
        """By axis of `parallelism`, why this model can't be split along it."""
        reason = "its load-balancing loss needs the routing of every layer and token in one place"
        return dict.fromkeys(("pipeline", "context"), reason) if self._balancing else {}

    def flops_by_part(self, input_len: int, target_len: int) -> dict[str, int]:
        """Forward and backward FLOPs of one row. A decoder-only model's targets are its inputs."""
        return {part: rate.flops(input_len, target_len) for part, rate in self._flop_rates.items()}

    def flops_per_batch(self, batch: Batch) -> int:
        rows, input_len = batch["input_ids"].shape
        if "rejected_input_ids" in batch:
            rows *= 2
        target_len = batch.get("labels", batch["input_ids"]).shape[-1]
        return rows * sum(self.flops_by_part(input_len, target_len).values())

    def _count_flop_rates(self) -> dict[str, FlopRate]:
        return decoder_flop_rates(self.hf_model)
