# Pretrains a small T5 with mimetic_init and Muon, in a few minutes on a laptop's CPU.
#
#   foundry-ext tokenizer builtin:python-docs t5-tokenizer --style t5 --vocab_size 2048
#   foundry-ext train yamls/recipes/laptop_t5_mimetic.yaml
#
# The rates were searched for a run of about this size and length. A much longer one needs lower rates.

variables:
  data: builtin:python-docs   # or a file, folder or glob of your own text
  tokenizer: t5-tokenizer     # a folder

run_name: laptop-t5-mimetic
max_seq_len: 128
global_train_batch_size: 64
max_duration: 150ba
eval_interval: 25ba
save_interval: 50ba

model:
  name: hf_t5
  flavor: debug
  mimetic_init: true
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
  lr: 0.24
  scale_parameter: true   # each step is relative to the parameter's RMS, as in adamw_scaled
  momentum: 0.775         # These two are for a short run; the defaults are 0.95 and [0.9, 0.95].
  betas: [0.6, 0.975]
  param_groups:
    - {param_str_match: shared|lm_head, lr: 0.12}
    - {param_str_match: relative_attention_bias, lr: 0.06}
    - {param_str_match: norm, lr: 0.0075}

scheduler:
  name: wsd
  t_warmup: 2ba
  t_decay: 0.5dur

algorithms:
  gradient_clipping:
    clipping_type: norm
    clipping_threshold: 1.0
