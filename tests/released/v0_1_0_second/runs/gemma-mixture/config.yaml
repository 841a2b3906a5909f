model:
  name: hf_gemma
  flavor: debug
  config_overrides:
    hidden_size: 8
    intermediate_size: 16
    num_hidden_layers: 1
    num_attention_heads: 2
    num_key_value_heads: 1
    initializer_range: 0.2
    head_dim: 4
    sliding_window: 8
tokenizer:
  name: tokenizer
train_loader:
  name: text
  dataset:
    streams:
      files:
        path: corpus.jsonl
        proportion: 0.75
      shards:
        local: shards
        proportion: 0.25
    phases:
    - start: 2ba
      proportions:
        files: 0.5
        shards: 0.5
    - start: 0.7dur
      proportions:
        shards: 1
optimizer:
  name: decoupled_adamw
  lr: 0.02
scheduler:
  name: wsd
  t_warmup: 1ba
max_seq_len: 32
max_duration: 7ba
global_train_batch_size: 4
run_dir: runs/gemma-mixture
device: cpu
run_name: gemma-mixture
