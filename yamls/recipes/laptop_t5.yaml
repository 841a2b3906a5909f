# Pretrains a small T5 with Muon, in a few minutes on a laptop's CPU.
#
#   foundry-ext tokenizer builtin:python-docs t5-tokenizer --style t5 --vocab_size 2048
#   foundry-ext train yamls/recipes/laptop_t5.yaml
#
# For a run of thousands of steps, take a quarter of both rates.

variables:
  data: builtin:python-docs   # or a file, folder or glob of your own text
  tokenizer: t5-tokenizer     # a folder

run_name: laptop-t5
max_seq_len: 128
global_train_batch_size: 16
max_duration: 400ba
eval_interval: 50ba
save_interval: 100ba

model:
  name: hf_t5
  flavor: debug
  config_overrides:
    d_model: 128
    d_ff: 384
    num_heads: 8

tokenizer:
  name: ${variables.tokenizer}

train_loader:
  name: text_denoising
  dataset:
    path: ${variables.data}
    eval_fraction: 0.05

optimizer:
  name: muon
  lr: 6.0e-2
  scale_parameter: true   # each step is relative to the parameter's RMS, as in adamw_scaled
  momentum: 0.85          # for a short run; the default is 0.95
  param_groups:
    - {param_str_match: shared|lm_head|relative_attention_bias, lr: 0.18}

scheduler:
  name: wsd
  t_warmup: 20ba
  t_decay: 0.5dur

algorithms:
  gradient_clipping:
    clipping_type: norm
    clipping_threshold: 1.0
