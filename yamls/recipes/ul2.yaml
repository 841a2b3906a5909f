# Pretrains a T5 v1.1 large with UL2's mixture of denoisers, on a TPU v5e-8.
#
#   composer scripts/train.py yamls/recipes/ul2.yaml variables.data=my-corpus/

variables:
  data: corpus/

run_name: ul2-large
device: tpu
max_seq_len: 512
global_train_batch_size: 1024
device_train_microbatch_size: 32   # with fewer rows, the chips wait if a step is traced anew
activation_checkpointing: true
compile_config: {}   # for device=gpu; a TPU always compiles
max_duration: 100000ba
eval_interval: 2000ba
save_interval: 1000ba
save_num_checkpoints_to_keep: 2

model:
  name: hf_t5
  flavor: v1_1-large
  init_device: meta
  z_loss: 1.0e-4
  config_overrides:
    dropout_rate: 0.0

tokenizer:
  name: google-t5/t5-small

train_loader:
  name: text_denoising
  dataset:
    path: ${variables.data}
    eval_fraction: 0.0001
  mixture_of_denoisers:
    preset: ul2

optimizer:
  name: adafactor
  lr: 1.0e-2

scheduler:
  name: inv_sqrt
  t_warmup: 10000ba

algorithms:
  gradient_clipping:
    clipping_type: norm
    clipping_threshold: 1.0
