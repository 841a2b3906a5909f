# Turns Gemma 3 270M into a T5Gemma 2, and trains it with that paper's denoisers on a TPU v5e-8.
# The model is gated: accept its licence and run `hf auth login`. The rate and the length are untuned.
#
#   foundry-ext train yamls/recipes/t5gemma2_270m.yaml variables.data=my-corpus/

variables:
  data: corpus/
  model: google/gemma-3-270m   # or a folder or a run, with a Gemma 2 or 3

run_name: t5gemma2-270m
device: tpu
max_seq_len: 1024
global_train_batch_size: 256
device_train_microbatch_size: 4
max_duration: 20000ba
eval_interval: 1000ba
save_interval: 1000ba
save_num_checkpoints_to_keep: 2

model:
  name: hf_t5gemma
  adapt_from: ${variables.model}
  adapt_vocab_for_denoising: true   # Gemma's tokenizer has no sentinels
  init_device: mixed
  z_loss: 1.0e-5

tokenizer:
  name: ${variables.model}

train_loader:
  name: text_denoising
  dataset:
    path: ${variables.data}
    eval_fraction: 0.001
  mixture_of_denoisers:
    preset: t5gemma2

optimizer:
  name: decoupled_adamw
  lr: 3.0e-4
  betas: [0.9, 0.95]
  weight_decay: 3.0e-5   # not multiplied by lr: this is AdamW's usual 0.1

scheduler:
  name: cosine_with_warmup
  t_warmup: 100ba
  alpha_f: 0.1

algorithms:
  gradient_clipping:
    clipping_type: norm
    clipping_threshold: 1.0
