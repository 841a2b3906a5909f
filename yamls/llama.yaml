# Pretrains a small Llama on whichever device is there: TPU, GPU or CPU.
#
#   composer scripts/train.py yamls/llama.yaml
#   composer -n 2 scripts/train.py yamls/llama.yaml variables.data=my-corpus/ run_name=mine

variables:
  data: builtin:python-docs   # or a file, folder or glob of your own text
  width: 128
  mlp_width: 384
  layers: 2
  seq_len: 128
  batch: 8
  steps: 100ba

run_name: llama
max_seq_len: ${variables.seq_len}
global_train_batch_size: ${variables.batch}
max_duration: ${variables.steps}
eval_interval: 50ba

model:
  name: hf_llama
  flavor: debug               # `foundry-ext list` shows the published sizes
  z_loss: 1.0e-4
  config_overrides:
    hidden_size: ${variables.width}
    intermediate_size: ${variables.mlp_width}
    num_hidden_layers: ${variables.layers}

tokenizer:
  name: HuggingFaceTB/SmolLM2-135M

train_loader:
  name: text
  dataset:
    path: ${variables.data}
    max_seq_len: ${max_seq_len}
    eval_fraction: 0.05

optimizer:
  name: decoupled_adamw
  lr: 3.0e-3
  betas: [0.9, 0.95]

scheduler:
  name: cosine_with_warmup
  t_warmup: 0.1dur
  alpha_f: 0.1

algorithms:
  gradient_clipping:
    clipping_type: norm
    clipping_threshold: 1.0
