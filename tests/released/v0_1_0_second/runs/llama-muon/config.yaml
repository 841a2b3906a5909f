model:
  name: hf_llama
  flavor: debug
  z_loss: 0.001
  config_overrides:
    hidden_size: 8
    intermediate_size: 16
    num_hidden_layers: 1
    num_attention_heads: 2
    num_key_value_heads: 1
    initializer_range: 0.2
tokenizer:
  name: tokenizer
train_loader:
  name: text
  dataset:
    path: corpus.jsonl
optimizer:
  name: muon
  lr: 0.02
  weight_decay: 0.1
scheduler:
  name: wsd
  t_warmup: 1ba
max_seq_len: 32
max_duration: 7ba
global_train_batch_size: 4
run_dir: runs/llama-muon
device: cpu
run_name: llama-muon
