# Turns the Gemma of laptop_gemma.yaml into a T5Gemma 2, and trains it to denoise on a laptop's CPU.
#
#   foundry-ext train yamls/recipes/laptop_t5gemma.yaml

variables:
  data: builtin:python-docs   # the Gemma's text, so that both hold out the same part
  model: runs/laptop-gemma/hf

run_name: laptop-t5gemma
max_seq_len: 128
global_train_batch_size: 16
max_duration: 100ba
eval_interval: 50ba
save_interval: 100ba

model:
  name: hf_t5gemma
  adapt_from: ${variables.model}
  adapt_vocab_for_denoising: true

tokenizer:
  name: ${variables.model}

train_loader:
  name: text_denoising
  dataset:
    path: ${variables.data}
    eval_fraction: 0.05
  mixture_of_denoisers:
    preset: t5gemma2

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
