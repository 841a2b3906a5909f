"""The names that Foundry and we register, with the keys that each takes.

Asking the registries costs an import of torch, so the answers are written down here, and a test compares
them with the constructors. `key!` is required; `*` means that other keys are passed on.
"""

from typing import Annotated, Any, Literal

from pydantic import Field

from foundry_ext.config.values import NonNegative, TimeWithUnit

_DecayRate = Annotated[NonNegative, Field(lt=1)]
_LOADER = "dataset! drop_last num_workers pin_memory prefetch_factor persistent_workers timeout"
_WARM_UP = "t_warmup! t_max scale_warmup"

KEYS: dict[str, dict[str, str]] = {
    "optimizer": {
        "decoupled_adamw": "lr betas eps weight_decay amsgrad",
        "decoupled_lionw": "lr betas weight_decay",
        "adamw_scaled": "lr betas eps weight_decay",
        "adafactor": "lr eps clip_threshold decay_rate beta1 weight_decay scale_parameter relative_step "
        "warmup_init",
        "muon": "lr momentum betas eps weight_decay scale_parameter",
        "adalr_lion": "lr betas weight_decay outlier_threshold timeout lr_penalty min_scale",
        "clip_lion": "lr betas weight_decay outlier_threshold",
        "no_op": "",
    },
    "scheduler": {
        "constant_with_warmup": f"{_WARM_UP} alpha",
        "cosine_with_warmup": f"{_WARM_UP} alpha_f",
        "linear_decay_with_warmup": f"{_WARM_UP} alpha_i alpha_f",
        "inv_sqrt": "t_warmup",
        "wsd": "t_warmup! t_decay decay alpha_f",
        "inv_sqrt_with_warmup": "t_warmup! t_scale! t_cooldown! t_max alpha_f_decay alpha_f_cooldown",
    },
    "algorithm": {
        "gradient_clipping": "clipping_type! clipping_threshold!",
        "alibi": "max_sequence_length! train_sequence_length_scaling",
        "gated_linear_units": "act_fn gated_layer_bias non_gated_layer_bias",
        "low_precision_layernorm": "apply_at",
    },
    "callback": {
        "async_eval": "interval! eval_run_config",
        "curriculum_learning": "schedule! duration!",
        "dataset_swap": "dataset_index!",
        "early_stopper": "monitor! dataloader_label! comp min_delta patience",
        "env_logging": "workspace_dir log_git log_nvidia log_docker log_packages log_system log_gpu "
        "log_distributed packages_to_log",
        "eval_output_logging": "log_tokens log_output_text *",
        "fdiff_metrics": "diff_train_metrics diff_eval_metrics",
        "generate_callback": "prompts! interval! batch_size *",
        "global_lr_scaling": "lr_scale! wd_pct",
        "hf_checkpointer": "save_folder! save_interval! huggingface_folder_name precision overwrite "
        "mlflow_registered_model_name mlflow_logging_config flatten_imports final_register_only "
        "register_wait_seconds",
        "kill_loss_spike": "log_only patience outlier_multiplier window_size loss_cap",
        "layer_freezing": "layer_names!",
        "load_checkpoint": "load_path! load_weights_only strict_model_weights ignore_keys event",
        "loss_perp_v_len": "log_batch_interval! compute_batch_interval! ignore_index",
        "lr_monitor": "",
        "mbmoe_tok_per_expert": "log_interval log_every_layer all_reduce_stats normalize",
        "memory_monitor": "memory_keys dist_aggregate_batch_interval",
        "memory_snapshot": "skip_batches interval max_entries folder filename remote_file_name overwrite",
        "mono_checkpoint_saver": "save_folder! batch_interval! filename overwrite keep_optimizers",
        "nan_monitor": "",
        "oom_observer": "max_entries folder filename remote_file_name overwrite",
        "optimizer_monitor": "log_optimizer_metrics batch_log_interval",
        "run_timeout": "timeout",
        "runtime_estimator": "skip_batches time_unit",
        "scheduled_gc": "batch_interval! gen_1_batch_interval eval_keep_disabled",
        "speed_monitor": "window_size gpu_flops_available time_unit",
        "system_metrics_monitor": "log_all_data",
    },
    "logger": {
        "in_memory_logger": "",
        "inmemory": "",
        "mlflow": "experiment_name run_name tags tracking_uri rank_zero_only flush_interval "
        "model_registry_prefix model_registry_uri synchronous log_system_metrics rename_metrics "
        "ignore_metrics ignore_hyperparameters run_group resume logging_buffer_seconds "
        "log_duplicated_metric_every_n_steps",
        "mosaicml": "log_interval ignore_keys ignore_exceptions",
        "tensorboard": "log_dir flush_interval rank_zero_only",
        "wandb": "project group name entity tags log_artifacts rank_zero_only init_kwargs",
    },
    # Those of our own models and loaders have full schemas, which sections.py applies.
    "model": dict.fromkeys(
        "hf_t5 ext_hf_t5 hf_llama hf_gemma hf_decoder hf_causal_lm mpt_causal_lm contrastive_lm "  # noqa: SIM905
        "finetune_embedding_model openai_causal_lm openai_chat fmapi_causal_lm fmapi_chat".split(),
        "*",
    ),
    "loader": {
        "text": _LOADER,
        "text_denoising": "*",
        "finetuning": _LOADER,
        "contrastive_pairs": f"{_LOADER} max_hard_negatives",
    },
}

# The `dataset` blocks of Foundry's loaders, which drop or only log a key that they don't know.
_STREAMING = (
    "allow_unsafe_types batching_method cache_limit download_retry download_timeout epoch_size keep_zip "
    "local max_seq_len num_canonical_nodes partition_algo predownload remote replication "
    "sampling_granularity sampling_method seq_parallel_replication shuffle shuffle_algo shuffle_block_size "
    "shuffle_seed split stream_config stream_name streams token_encoding_type validate_hash"
)
DATASET_KEYS = {
    "text": f"{_STREAMING} bos_token_id eos_token_id mlm_probability override_bos_token_id_mismatch_error "
    "override_eos_token_id_mismatch_error",
    "finetuning": f"{_STREAMING} allow_pad_trimming auto_packing_replication decoder_only_format hf_kwargs "
    "hf_name max_leftover_bins_to_keep packing_ratio pad_to_longest preprocessing_fn safe_load "
    "target_prompts target_responses bos_token_id eos_token_id",
}

# Keys that the builder of each kind takes for itself, before it calls the constructor.
BUILDER_KEYS = {
    "optimizer": "name disable_grad param_groups",
    "scheduler": "name",
    "model": "name master_weights_dtype",
    "loader": "name label",
}

# Keys that mean the same in every built-in optimizer, scheduler and algorithm.
TYPES: dict[str, Any] = {
    **dict.fromkeys(("lr", "weight_decay", "clipping_threshold"), NonNegative),
    **dict.fromkeys(("alpha", "alpha_i", "alpha_f", "alpha_f_decay", "alpha_f_cooldown"), NonNegative),
    **dict.fromkeys(("t_warmup", "t_max", "t_scale", "t_cooldown", "t_decay"), TimeWithUnit),
    **dict.fromkeys(("amsgrad", "scale_warmup", "scale_parameter", "relative_step", "warmup_init"), bool),
    "betas": tuple[_DecayRate, _DecayRate],
    "momentum": _DecayRate,
    "decay": Literal["linear", "sqrt"],
    "clipping_type": Literal["norm", "value", "adaptive"],
    "param_groups": list[dict[str, Any]] | None,
}
