# Pretrains a small T5 v1.1 with span corruption and z-loss, sharded over every XLA device.
# It uses the TPU if there is one, and four CPU devices otherwise.
#
#   composer scripts/train.py yamls/t5_tpu.yaml
#   composer scripts/train.py yamls/t5_tpu.yaml variables.data=my-corpus/ run_name=mine

variables:
  data: builtin:python-docs   # or a file, folder or glob of your own text
  width: 128
  mlp_width: 256
  heads: 2                    # of 64 each
  layers: 2                   # in the encoder, and as many in the decoder
  seq_len: 128
  batch: 16
  steps: 50ba

run_name: t5-tpu
device: xla
max_seq_len: ${variables.seq_len}
global_train_batch_size: ${variables.batch}
max_duration: ${variables.steps}
eval_interval: 25ba

model:
  name: hf_t5
  flavor: v1_1-small
  init_device: meta
  z_loss: 1.0e-4
  config_overrides:
    d_model: ${variables.width}
    d_ff: ${variables.mlp_width}
    num_heads: ${variables.heads}
    num_layers: ${variables.layers}
    dropout_rate: 0.0

tokenizer:
  name: google-t5/t5-small

train_loader:
  name: text_denoising
  dataset:
    path: ${variables.data}
    max_seq_len: ${max_seq_len}
    eval_fraction: 0.05

optimizer:
  name: adamw_scaled
  lr: 2.0e-2

scheduler:
  name: cosine_with_warmup
  t_warmup: 0.1dur
  alpha_f: 0.1

algorithms:
  gradient_clipping:
    clipping_type: norm
    clipping_threshold: 1.0
