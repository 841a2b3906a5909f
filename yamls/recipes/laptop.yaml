# Pretrains a small Llama with Muon, in a few minutes on a laptop's CPU.
#
#   foundry-ext tokenizer builtin:python-docs tokenizer --style llama --vocab_size 2048
#   foundry-ext train yamls/recipes/laptop.yaml
#
# The built-in text is short, so more steps than these only memorise it. On your own, raise max_duration.

variables:
  data: builtin:python-docs   # or a file, folder or glob of your own text
  tokenizer: tokenizer        # a folder

run_name: laptop
max_seq_len: 128
global_train_batch_size: 16
max_duration: 300ba
eval_interval: 25ba
save_interval: 100ba

model:
  name: hf_llama
  flavor: debug
  z_loss: 1.0e-4
  config_overrides:
    hidden_size: 128
    intermediate_size: 384
    num_hidden_layers: 4

tokenizer:
  name: ${variables.tokenizer}

train_loader:
  name: text
  dataset:
    path: ${variables.data}
    eval_fraction: 0.05

optimizer:
  name: muon
  lr: 1.0e-2
  momentum: 0.85      # for a short run; the default is 0.95
  weight_decay: 0.3   # for a text that is read several times
  param_groups:
    - {param_str_match: embed_tokens, lr: 3.0e-2}
    - {param_str_match: norm, weight_decay: 0.0}

scheduler:
  name: wsd
  t_warmup: 20ba
  t_decay: 0.5dur

algorithms:
  gradient_clipping:
    clipping_type: norm
    clipping_threshold: 1.0
