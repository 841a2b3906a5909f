# Written as for stock Foundry: it uses none of our keys.
variables:
  data_local: ./my-data
  data_remote:
  max_seq_len: 1024
  global_seed: 17
  model_name: google-t5/t5-base
  run_name:

max_seq_len: ${variables.max_seq_len}
run_name: ${variables.run_name}
max_duration: 1ep
eval_interval: 1ep
global_train_batch_size: 256
device_train_microbatch_size: auto
device_eval_batch_size: 8

tokenizer:
  name: ${variables.model_name}
  kwargs:
    model_max_length: ${variables.max_seq_len}

model:
  name: hf_t5
  pretrained_model_name_or_path: ${variables.model_name}
  pretrained: true

optimizer:
  name: decoupled_adamw
  lr: 5.0e-5
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  weight_decay: 0

train_loader:
  name: finetuning
  dataset:
    hf_name: ${variables.data_local}
    split: train
    max_seq_len: ${variables.max_seq_len}
    allow_pad_trimming: false
    decoder_only_format: false
    shuffle: true
  drop_last: true
  num_workers: 1
  pin_memory: false
  prefetch_factor: 2
  persistent_workers: true
  timeout: 0

eval_loader:
  name: finetuning
  dataset:
    hf_name: ${variables.data_local}
    split: validation
    max_seq_len: ${variables.max_seq_len}
    allow_pad_trimming: false
    decoder_only_format: false
    shuffle: false
  drop_last: false
  num_workers: 1
  pin_memory: false
  prefetch_factor: 2
  persistent_workers: true
  timeout: 0

fsdp_config:
  sharding_strategy: FULL_SHARD
  mixed_precision: PURE
  activation_checkpointing: true
  activation_checkpointing_reentrant: false
  activation_cpu_offload: false
  limit_all_gathers: true

# Optimization
scheduler:
  name: cosine_with_warmup
  t_warmup: 100ba
  alpha_f: 0.1

algorithms:
  gradient_clipping:
    clipping_type: norm
    clipping_threshold: 1.0

eval_first: false
eval_subset_num_batches: -1
seed: ${variables.global_seed}
precision: amp_bf16

# Logging
progress_bar: false
log_to_console: true
console_log_interval: 1ba

callbacks:
  speed_monitor:
    window_size: 10
  lr_monitor: {}
  memory_monitor: {}
  runtime_estimator: {}
