# Pretrains T5 v1.1 base on C4, on a TPU v5e-8.
# The run reads 4.8 billion tokens, which C4's first 40 files cover:
#
#   huggingface-cli download allenai/c4 --repo-type dataset --include 'en/c4-train.000[0-3]*' --local-dir c4
#   foundry-ext prepare yamls/recipes/t5_v1_1_base_c4.yaml
#   composer scripts/train.py yamls/recipes/t5_v1_1_base_c4.yaml

variables:
  data: c4/en/c4-train.*.json.gz

run_name: t5-v1_1-base-c4
device: tpu
max_seq_len: 512   # with targets of 114
global_train_batch_size: 128
compile_config: {}   # for device=gpu; a TPU always compiles
max_duration: 65536ba
eval_interval: 2000ba
save_interval: 2000ba
save_num_checkpoints_to_keep: 2

model:
  name: hf_t5
  flavor: v1_1-base
  init_device: meta
  z_loss: 1.0e-4
  config_overrides:
    dropout_rate: 0.0

tokenizer:
  name: google-t5/t5-small   # every size of T5 has this vocabulary

train_loader:
  name: text_denoising
  dataset:
    path: ${variables.data}
    eval_fraction: 0.0005

optimizer:
  name: adamw_scaled   # each step is scaled by the parameter's RMS
  lr: 2.0e-2

scheduler:
  name: cosine_with_warmup
  t_warmup: 10000ba

algorithms:
  gradient_clipping:
    clipping_type: norm
    clipping_threshold: 1.0
