# Pretrains a small Gemma 3 on a laptop's CPU, for laptop_t5gemma.yaml to adapt.
#
#   foundry-ext tokenizer builtin:python-docs tokenizer --style llama --vocab_size 2048
#   foundry-ext train yamls/recipes/laptop_gemma.yaml

variables:
  data: builtin:python-docs   # or a file, folder or glob of your own text
  tokenizer: tokenizer        # a folder

run_name: laptop-gemma
max_seq_len: 128
global_train_batch_size: 16
max_duration: 200ba
eval_interval: 50ba
save_interval: 100ba

model:
  name: hf_gemma
  flavor: 3-270m
  config_overrides:
    vocab_size: 2048
    hidden_size: 96
    intermediate_size: 256
    num_hidden_layers: 2
    head_dim: 32
    query_pre_attn_scalar: 32
    sliding_window: 32
    sliding_window_pattern: 2

tokenizer:
  name: ${variables.tokenizer}

train_loader:
  name: text
  dataset:
    path: ${variables.data}
    eval_fraction: 0.05

optimizer:
  name: muon
  lr: 0.01

scheduler:
  name: wsd
  t_warmup: 10ba
  t_decay: 0.5dur

algorithms:
  gradient_clipping:
    clipping_type: norm
    clipping_threshold: 1.0
