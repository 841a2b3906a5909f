model:
  adapt_vocab_for_denoising: true
  config_overrides:
    d_ff: 16
    d_kv: 4
    d_model: 8
    dropout_rate: 0.0
    num_heads: 2
    num_layers: 1
  flavor: debug
  name: hf_t5
  z_loss: 0.001
tokenizer:
  name: mt5
train_loader:
  dataset:
    path: corpus.jsonl
  name: text_denoising
optimizer:
  lr: 0.05
  name: adafactor
scheduler:
  name: constant_with_warmup
  t_warmup: 0ba
max_seq_len: 32
max_duration: 2ba
global_train_batch_size: 4
run_dir: null
device: cpu
run_name: mt5
