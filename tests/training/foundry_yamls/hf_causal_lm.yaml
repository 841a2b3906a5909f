# Written as for stock Foundry: it uses none of our keys.
variables:
  data_local: ./my-data
  data_remote:
  max_seq_len: 4096
  global_seed: 17
  model_name: some/llama
  run_name:

max_seq_len: ${variables.max_seq_len}
run_name: ${variables.run_name}
max_duration: 4800ba
eval_interval: 500ba
global_train_batch_size: 256
device_train_microbatch_size: 8
device_eval_batch_size: 8

tokenizer:
  name: ${variables.model_name}
  kwargs:
    model_max_length: ${variables.max_seq_len}

model:
  name: hf_causal_lm
  pretrained_model_name_or_path: ${variables.model_name}
  pretrained: true
  init_device: mixed
  use_auth_token: false

optimizer:
  name: decoupled_lionw
  lr: 5.0e-7
  betas: [0.9, 0.95]
  weight_decay: 0.0

train_loader:
  name: text
  dataset:
    local: ${variables.data_local}
    remote: ${variables.data_remote}
    split: train
    shuffle: true
    max_seq_len: ${variables.max_seq_len}
    shuffle_seed: ${variables.global_seed}
  drop_last: true
  num_workers: 1

eval_loader:
  name: text
  dataset:
    local: ${variables.data_local}
    remote: ${variables.data_remote}
    split: val
    shuffle: false
    max_seq_len: ${variables.max_seq_len}
    shuffle_seed: ${variables.global_seed}
  drop_last: false
  num_workers: 1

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
