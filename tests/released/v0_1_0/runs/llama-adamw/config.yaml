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
    mask_documents: true
    eval_fraction: 0.05
optimizer:
  name: decoupled_adamw
  lr: 0.02
scheduler:
  name: cosine_with_warmup
  t_warmup: 2ba
max_seq_len: 32
max_duration: 7ba
global_train_batch_size: 4
run_dir: runs/llama-adamw
device: cpu
run_name: llama-adamw
device_train_microbatch_size: 2
eval_interval: 2ba
