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
  name: finetuning
  dataset:
    hf_name: pairs
    split: train
    hf_kwargs:
      cache_dir: hf-cache
optimizer:
  name: decoupled_lionw
  lr: 0.01
  weight_decay: 0.001
scheduler:
  name: linear_decay_with_warmup
  t_warmup: 2ba
  alpha_f: 0.1
max_seq_len: 32
max_duration: 7ba
global_train_batch_size: 4
run_dir: runs/gemma-lion-foundry
device: cpu
run_name: gemma-lion-foundry
code_paths:
- plugins/counter.py
algorithms:
  gradient_clipping:
    clipping_type: norm
    clipping_threshold: 0.5
callbacks:
  speed_monitor:
    window_size: 2
  lr_monitor: {}
  released_counter: {}
