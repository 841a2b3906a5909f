model:
  name: hf_t5
  flavor: debug
  z_loss: 0.001
  config_overrides:
    d_model: 8
    d_ff: 16
    d_kv: 4
    num_heads: 2
    num_layers: 1
    dropout_rate: 0.0
tokenizer:
  name: tokenizer
train_loader:
  name: text_denoising
  dataset:
    path: corpus.jsonl
optimizer:
  name: adamw_scaled
  lr: 0.03
scheduler:
  name: inv_sqrt_with_warmup
  t_warmup: 2ba
  t_scale: 2ba
  t_cooldown: 2ba
max_seq_len: 32
max_duration: 7ba
global_train_batch_size: 4
run_dir: runs/t5-adamw-scaled
device: cpu
run_name: t5-adamw-scaled
