# Pretrains Gemma-2 2B on a TPU v5e-8.
# The tokenizer is gated: accept its licence and run `huggingface-cli login`, or name another.
#
#   composer scripts/train.py yamls/recipes/gemma_2_2b.yaml variables.data=my-corpus/

variables:
  data: corpus/

run_name: gemma-2-2b
device: tpu
max_seq_len: 2048
global_train_batch_size: 256
device_train_microbatch_size: 1
activation_checkpointing: true
compile_config: {}   # for device=gpu; a TPU always compiles
max_duration: 100000ba   # 20 tokens per parameter
eval_interval: 1000ba
save_interval: 500ba
save_num_checkpoints_to_keep: 1   # with the next one and hf/, 73 GB of a 100 GB boot disk

model:
  name: hf_gemma
  flavor: 2-2b
  init_device: meta
  z_loss: 1.0e-5

tokenizer:
  name: google/gemma-2-2b

train_loader:
  name: text
  dataset:
    path: ${variables.data}
    eval_fraction: 0.0001

optimizer:
  name: decoupled_adamw
  lr: 3.0e-4
  betas: [0.9, 0.95]
  weight_decay: 3.0e-5   # not multiplied by lr: this is AdamW's usual 0.1

scheduler:
  name: cosine_with_warmup
  t_warmup: 2000ba
  alpha_f: 0.1

algorithms:
  gradient_clipping:
    clipping_type: norm
    clipping_threshold: 1.0
