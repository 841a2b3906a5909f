"""A user's plugin that takes every hook of the 0.1.0 manual, and checks what each is given."""

import dataclasses
import os
from collections.abc import Mapping
from typing import ClassVar

import torch
from composer.core import Callback, DataSpec
from composer.models import ComposerModel
from composer.optim import ComposerScheduler
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from foundry_ext import (
    BaseModelArgs,
    HuggingFaceModelWithZLoss,
    TrainSpec,
    get_train_spec,
    register_train_spec,
)

WIDTH, VOCABULARY = 8, 384
TINY = {
    "model_type": "granite",  # it divides its logits, so the fused loss needs `hidden_states`
    "logits_scaling": 2.0,
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}
USUAL = get_train_spec("hf_llama")


def called(name):
    with open(f"calls-{os.environ.get('RANK', '0')}.txt", "a") as file:
        print(name, file=file)


def check_config(config):
    assert (config.max_seq_len, config.seed, config.model["name"]) == (32, 17, "released_granite")


class Args(BaseModelArgs):
    def update_from_config(self, job_config, tokenizer):
        called("update_from_config")
        check_config(job_config)
        assert isinstance(tokenizer, PreTrainedTokenizerBase)
        super().update_from_config(job_config, tokenizer)

    def get_nparams_and_flops(self, model, seq_len):
        called("get_nparams_and_flops")
        parameters, flops = super().get_nparams_and_flops(model, seq_len)
        assert parameters == sum(each.numel() for each in model.parameters())
        assert flops == sum(model.flops_by_part(seq_len, seq_len).values()) // seq_len
        return parameters, flops


class Granite(HuggingFaceModelWithZLoss):
    model_types = ("granite",)
    # The default plan would split the MLP too.
    tensor_plan: ClassVar = {"self_attn.[qkv]_proj": "colwise", "self_attn.o_proj": "rowwise"}

    @classmethod
    def from_model_args(cls, args):
        called("from_model_args")
        assert isinstance(args, Args) and args.hf_config == TINY and args.options["z_loss"] == 1e-3
        assert isinstance(args.tokenizer, PreTrainedTokenizerBase)
        return super().from_model_args(args)

    def transform_model(self, model):
        called("transform_model")
        assert isinstance(model, PreTrainedModel)
        model.model.norm.requires_grad_(False)
        return model

    def initial_weight(self, name, shape, generator):
        called("initial_weight")
        assert isinstance(name, str) and isinstance(shape, torch.Size)
        assert isinstance(generator, torch.Generator)
        if name == "lm_head.weight":
            assert shape == (VOCABULARY, WIDTH)
            return 2 * torch.rand(shape, generator=generator) - 1
        if len(shape) > 1:
            return torch.rand(shape, generator=generator) - 0.5
        return super().initial_weight(name, shape, generator)

    def hidden_states(self, batch):
        called("hidden_states")
        assert isinstance(batch, Mapping) and batch["input_ids"].dtype == torch.int64
        hidden = super().hidden_states(batch)
        assert hidden.shape[:2] == batch["input_ids"].shape
        return hidden / TINY["logits_scaling"]

    def loss(self, outputs, batch):
        called("loss")
        targets = self.targets(batch)
        assert targets.shape == batch["labels"].shape == (2, 32)
        assert torch.equal(targets[:, :-1], batch["labels"][:, 1:]) and (targets[:, -1] == -100).all()
        for name in ("loss", "cross_entropy", "z_loss", "count", "correct"):
            assert getattr(outputs, name).shape == () and outputs[name] is getattr(outputs, name)
        assert outputs.count == (targets != -100).sum()
        assert outputs.hidden.shape == (2, 32, WIDTH) and outputs.logits.shape == (2, 32, VOCABULARY)
        logits = outputs.logits[targets != -100]
        plain = torch.nn.functional.cross_entropy(logits, targets[targets != -100])
        torch.testing.assert_close(outputs.cross_entropy, plain)
        torch.testing.assert_close(outputs.loss, plain + 1e-3 * logits.logsumexp(-1).square().mean())
        terms = super().loss(outputs, batch)
        assert {"total", "cross_entropy", "z_loss"} <= set(terms)
        penalty = 0.1 * logits.square().mean()
        return {**terms, "total": terms["total"] + penalty, "penalty": penalty}


def build_tokenizer(section):
    called("build_tokenizer_fn")
    assert isinstance(section, Mapping) and section["name"] == "tokenizer"
    return USUAL.build_tokenizer_fn(section)


def build_dataloader(section, tokenizer, context):
    called("build_dataloader_fn")
    assert isinstance(section, Mapping) and section["dataset"]["path"] == "corpus.jsonl"
    assert isinstance(tokenizer, PreTrainedTokenizerBase) and type(context).__name__ == "LoaderContext"
    assert (context.batch_size, context.data_rank, context.data_size, context.seed) == (4, 0, 1, 17)
    assert (context.is_train, context.is_encoder_decoder, context.pin_memory) == (True, False, False)
    assert context.max_seq_len == 32
    loader = USUAL.build_dataloader_fn(section, tokenizer, dataclasses.replace(context, seed=5))
    assert isinstance(loader, DataSpec)
    return DataSpec(loader.dataloader, get_num_tokens_in_batch=loader.get_num_tokens_in_batch)


def pipeline(model, runtime, config):
    called("pipelining_fn")
    assert isinstance(model, Granite)
    check_config(config)
    USUAL.pipelining_fn(model, runtime, config)


def parallelize(model, runtime, config):
    called("parallelize_fn")
    assert isinstance(model, Granite) and isinstance(model, ComposerModel)
    assert isinstance(model.model, PreTrainedModel)
    check_config(config)
    USUAL.parallelize_fn(model, runtime, config)


def build_optimizer(model, section):
    called("build_optimizers_fn")
    assert isinstance(model, Granite) and dict(section) == {"name": "own_sgd", "lr": 0.2}
    assert not any(each.is_meta for each in model.parameters())
    return torch.optim.SGD([each for each in model.parameters() if each.requires_grad], lr=section["lr"])


class Halving(ComposerScheduler):
    def __call__(self, state, ssr=1.0):
        return 0.5 ** int(state.timestamp.batch)


def build_scheduler(section):
    called("build_lr_schedulers_fn")
    assert dict(section) == {"name": "own_halving", "every": 1}
    return Halving()


def build_loss(model, config):
    called("build_loss_fn")
    assert isinstance(model, Granite)
    check_config(config)

    def loss(outputs, batch):
        terms = model.loss(outputs, batch)
        return {**terms, "total": 1.5 * terms["total"]}

    return loss


class Figures(Callback):
    def batch_end(self, state, logger):
        keys = {"loss", "cross_entropy", "z_loss", "penalty", "grad_norm", "lr", "tokens", "step_seconds"}
        assert keys <= set(state.step_record)
        called(f"step_record:{state.step_record['step']}")


def build_metrics_processor(config):
    called("build_metrics_processor_fn")
    check_config(config)
    return Figures()


register_train_spec(
    TrainSpec(
        name="released_granite",
        cls=Granite,
        config={"tiny": Args(TINY)},
        parallelize_fn=parallelize,
        pipelining_fn=pipeline,
        build_optimizers_fn=build_optimizer,
        build_lr_schedulers_fn=build_scheduler,
        build_dataloader_fn=build_dataloader,
        build_tokenizer_fn=build_tokenizer,
        build_loss_fn=build_loss,
        build_metrics_processor_fn=build_metrics_processor,
    )
)
