"""The configs that were recorded. Add cases for a new release; never change these."""

import copy

_DECODER = {
    "hidden_size": 8,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "initializer_range": 0.2,
}
T5 = {
    "name": "hf_t5",
    "flavor": "debug",
    "z_loss": 1e-3,
    "config_overrides": {
        "d_model": 8,
        "d_ff": 16,
        "d_kv": 4,
        "num_heads": 2,
        "num_layers": 1,
        "dropout_rate": 0.0,
    },
}
LLAMA = {"name": "hf_llama", "flavor": "debug", "z_loss": 1e-3, "config_overrides": _DECODER}
GEMMA = {
    "name": "hf_gemma",
    "flavor": "debug",
    "config_overrides": {**_DECODER, "head_dim": 4, "sliding_window": 8},
}


def text(name="text", **dataset):
    return {"name": name, "dataset": {"path": "corpus.jsonl", **dataset}}


DENOISING = text("text_denoising")
UL2 = {**DENOISING, "mixture_of_denoisers": {"preset": "ul2"}}
PAIRS = {
    "name": "finetuning",
    "dataset": {"hf_name": "pairs", "split": "train", "hf_kwargs": {"cache_dir": "hf-cache"}},
}


def config(name, model, loader, **changes):
    settings = {
        "run_dir": f"runs/{name}",
        "device": "cpu",
        "max_seq_len": 32,
        "global_train_batch_size": 4,
        "max_duration": "2ba",
        "model": model,
        "tokenizer": {"name": "tokenizer"},
        "train_loader": loader,
        "optimizer": {"name": "decoupled_adamw", "lr": 0.01},
        "scheduler": {"name": "constant_with_warmup", "t_warmup": "0ba"},
    }
    return copy.deepcopy(settings | changes)


STOPPED_AT = 3


def _run(name, model, loader, optimizer, scheduler, **changes):
    settings = {"max_duration": "7ba", "optimizer": optimizer, "scheduler": scheduler, **changes}
    return name, config(name, model, loader, **settings)


# Every optimizer and every schedule of the manual.
RUNS = dict(
    [
        _run(
            "llama-adamw",
            LLAMA,
            text(mask_documents=True, eval_fraction=0.05),
            {"name": "decoupled_adamw", "lr": 0.02},
            {"name": "cosine_with_warmup", "t_warmup": "2ba"},
            eval_interval="2ba",
            device_train_microbatch_size=2,
        ),
        _run(
            "gemma-lion-foundry",
            GEMMA,
            PAIRS,
            {"name": "decoupled_lionw", "lr": 0.01, "weight_decay": 1e-3},
            {"name": "linear_decay_with_warmup", "t_warmup": "2ba", "alpha_f": 0.1},
            code_paths=["plugins/counter.py"],
            callbacks={"speed_monitor": {"window_size": 2}, "lr_monitor": {}, "released_counter": {}},
            algorithms={"gradient_clipping": {"clipping_type": "norm", "clipping_threshold": 0.5}},
        ),
        _run(
            "t5-adamw-scaled",
            T5,
            DENOISING,
            {"name": "adamw_scaled", "lr": 0.03},
            {"name": "inv_sqrt_with_warmup", "t_warmup": "2ba", "t_scale": "2ba", "t_cooldown": "2ba"},
        ),
        _run(
            "t5-adafactor",
            T5,
            UL2,
            {"name": "adafactor", "lr": 0.03},
            {"name": "inv_sqrt", "t_warmup": "2ba"},
        ),
        _run(
            "llama-lora",
            {
                **LLAMA,
                "peft_config": {
                    "peft_type": "LORA",
                    "task_type": "CAUSAL_LM",
                    "r": 2,
                    "target_modules": ["v_proj"],
                },
            },
            text(),
            {"name": "decoupled_adamw", "lr": 0.02},
            {"name": "constant_with_warmup", "t_warmup": "4ba"},
        ),
    ]
)

_LOADERS = {
    "text": (LLAMA, text()),
    "text-masked": (GEMMA, text(mask_documents=True)),
    "span-corruption": (T5, DENOISING),
    "ul2": (T5, UL2),
    "ul2-decoder": (LLAMA, UL2),
    "finetuning-t5": (T5, PAIRS),
    "finetuning-decoder": (LLAMA, PAIRS),
    "mds-text": (LLAMA, {"name": "text", "dataset": {"local": "shards", "shuffle": False}}),
    "mds-denoising": (T5, {"name": "text_denoising", "dataset": {"local": "shards"}}),
}
LOADERS = {name: config(name, *parts) for name, parts in _LOADERS.items()}
for _name in ("finetuning-t5", "finetuning-decoder"):  # the upgrade step that keeps Foundry's loader
    LOADERS[_name]["train_loader"] = {**PAIRS, "dataset": {**PAIRS["dataset"], "safe_load": False}}
# Rows enough to meet each of the seven denoisers.
LOADERS["ul2"]["global_train_batch_size"] = 16
# The cases whose tokens are in the stored cache.
CACHED = ("text", "mds-denoising")


def plugin(name="plugin", **changes):
    settings = {
        "code_paths": ["plugins/family.py"],
        "max_duration": "3ba",
        "device_train_microbatch_size": 2,
        "optimizer": {"name": "own_sgd", "lr": 0.2},
        "scheduler": {"name": "own_halving", "every": 1},
    }
    model = {"name": "released_granite", "flavor": "tiny", "z_loss": 1e-3}
    return config(name, model, text(), **settings | changes)
