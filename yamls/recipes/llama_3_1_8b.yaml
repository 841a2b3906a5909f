# Pretrains Llama 3.1 8B with FSDP2, on 80 GB GPUs.
# The tokenizer is gated: accept its licence and run `huggingface-cli login`, or name another.
#
#   composer -n 8 scripts/train.py yamls/recipes/llama_3_1_8b.yaml variables.data=my-corpus/
#
# On several nodes, add parallelism.shard=8 parallelism.replicate=-1 to shard within each node.

variables:
  data: corpus/

run_name: llama-3_1-8b
device: gpu
max_seq_len: 8192
global_train_batch_size: 512
device_train_microbatch_size: 1
activation_checkpointing: selective   # recomputes no matrix product
compile_config: {}
max_duration: 40000ba   # 21 tokens per parameter
eval_interval: 500ba
save_interval: 30min
save_num_checkpoints_to_keep: 2

parallelism:
  shard: -1

model:
  name: hf_llama
  flavor: 3.1-8b
  init_device: meta
  z_loss: 1.0e-5

tokenizer:
  name: meta-llama/Llama-3.1-8B

train_loader:
  name: text
  dataset:
    path: ${variables.data}
    mask_documents: true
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
