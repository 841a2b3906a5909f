# Pretrains a small T5 on your own text, in any language, with a tokenizer that is trained on it first.
#
#   foundry-ext tokenizer my-corpus/ my-tokenizer/ --style t5 --vocab_size 32000
#   composer scripts/train.py yamls/recipes/t5_any_language.yaml variables.data=my-corpus/

variables:
  data: corpus/
  tokenizer: my-tokenizer/

run_name: t5-any-language
max_seq_len: 512   # with targets of 114
global_train_batch_size: 128
device_train_microbatch_size: 8
max_duration: 20000ba   # 1.5 billion tokens
eval_interval: 1000ba
save_interval: 1000ba
save_num_checkpoints_to_keep: 2

model:
  name: hf_t5
  flavor: v1_1-small
  z_loss: 1.0e-4
  config_overrides:
    dropout_rate: 0.0   # use 0.1 if the run makes more than a few passes over the text

tokenizer:
  name: ${variables.tokenizer}

train_loader:
  name: text_denoising
  dataset:
    path: ${variables.data}
    eval_fraction: 0.005

optimizer:
  name: adamw_scaled   # each step is scaled by the parameter's RMS
  lr: 2.0e-2

scheduler:
  name: cosine_with_warmup
  t_warmup: 0.15dur

algorithms:
  gradient_clipping:
    clipping_type: norm
    clipping_threshold: 1.0
