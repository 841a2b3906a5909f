# Pretrains a small Llama with the Muon settings that won the benchmark, in a minute on a laptop's CPU.
#
#   foundry-ext tokenizer builtin:python-docs tokenizer --style llama --vocab_size 2048
#   foundry-ext train yamls/recipes/laptop_short.yaml
#
# The rates were searched for a run of about this size and length, on text that is read once.

variables:
  data: builtin:python-docs   # or a file, folder or glob of your own text
  tokenizer: tokenizer        # a folder

run_name: laptop-short
max_seq_len: 128
global_train_batch_size: 16
max_duration: 150ba
eval_interval: 25ba
save_interval: 50ba

model:
  name: hf_llama
  flavor: debug
  config_overrides:
    hidden_size: 128
    intermediate_size: 384
    num_attention_heads: 8
    num_key_value_heads: 8

tokenizer:
  name: ${variables.tokenizer}

train_loader:
  name: text
  dataset:
    path: ${variables.data}
    eval_fraction: 0.05

optimizer:
  name: muon
  lr: 0.02
  momentum: 0.775         # These two are for a short run; the defaults are 0.95 and [0.9, 0.95].
  betas: [0.6, 0.9875]
  param_groups:
    - {param_str_match: embed_tokens, lr: 0.113}

scheduler:
  name: wsd
  t_warmup: 4ba
  t_decay: 0.5dur

algorithms:
  gradient_clipping:
    clipping_type: norm
    clipping_threshold: 1.0
