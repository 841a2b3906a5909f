"""The built-in parts, written down so that a mistake is found before torch is imported.

A test compares these tables with the registries and constructors.
"""

from typing import Annotated, Literal

from pydantic import Field

from foundry_ext.config.keys import Block
from foundry_ext.config.values import NonNegative, TimeWithUnit

# Our parts, and the few of Composer's that most runs use, with their keys. `key!` is required.
KEYS = {
    "optimizer": {
        "decoupled_adamw": "lr betas eps weight_decay amsgrad",
        "adamw_scaled": "lr betas eps weight_decay",
        "adafactor": "lr eps clip_threshold decay_rate beta1 weight_decay scale_parameter relative_step "
        "warmup_init",
        "muon": "lr momentum betas eps weight_decay scale_parameter",
    },
    "scheduler": {
        "constant_with_warmup": "t_warmup! t_max scale_warmup alpha",
        "cosine_with_warmup": "t_warmup! t_max scale_warmup alpha_f",
        "linear_decay_with_warmup": "t_warmup! t_max scale_warmup alpha_i alpha_f",
        "inv_sqrt": "t_warmup",
        "wsd": "t_warmup! t_decay decay alpha_f",
    },
    "algorithm": {"gradient_clipping": "clipping_type! clipping_threshold!"},
}

# The other names. Our models and loaders have schemas; the rest are checked once they are imported.
_OTHER_NAMES = {
    "model": "hf_t5 ext_hf_t5 hf_llama hf_gemma hf_t5gemma hf_decoder hf_causal_lm mpt_causal_lm "
    "contrastive_lm finetune_embedding_model openai_causal_lm openai_chat fmapi_causal_lm fmapi_chat",
    "loader": "text text_denoising finetuning contrastive_pairs",
    "optimizer": "decoupled_lionw adalr_lion clip_lion no_op",
    "scheduler": "inv_sqrt_with_warmup",
    "algorithm": "alibi gated_linear_units low_precision_layernorm",
    "callback": "async_eval curriculum_learning dataset_swap early_stopper env_logging eval_output_logging "
    "fdiff_metrics generate_callback global_lr_scaling hf_checkpointer kill_loss_spike layer_freezing "
    "load_checkpoint loss_perp_v_len lr_monitor mbmoe_tok_per_expert memory_monitor memory_snapshot "
    "mono_checkpoint_saver nan_monitor oom_observer optimizer_monitor run_timeout runtime_estimator "
    "scheduled_gc speed_monitor system_metrics_monitor",
    "logger": "in_memory_logger inmemory mlflow mosaicml tensorboard wandb",
}
NAMES = {kind: [*KEYS.get(kind, ()), *names.split()] for kind, names in _OTHER_NAMES.items()}

# Keys that mean the same in every built-in optimizer, scheduler, algorithm and loader.
_DecayRate = Annotated[NonNegative, Field(lt=1)]
TYPES: dict[str, object] = {
    **dict.fromkeys(("lr", "weight_decay", "clipping_threshold"), NonNegative),
    **dict.fromkeys(("alpha", "alpha_i", "alpha_f", "alpha_f_decay", "alpha_f_cooldown"), NonNegative),
    **dict.fromkeys(("t_warmup", "t_max", "t_scale", "t_cooldown", "t_decay"), TimeWithUnit),
    **dict.fromkeys(("amsgrad", "scale_warmup", "scale_parameter", "relative_step", "warmup_init"), bool),
    "betas": tuple[_DecayRate, _DecayRate],
    "momentum": _DecayRate,
    "decay": Literal["linear", "sqrt"],
    "clipping_type": Literal["norm", "value", "adaptive"],
    "param_groups": list[Block] | None,
    "dataset": Block,
    "shuffle": bool,
}
