# Made the checkpoint beside it, on two ranks with max_duration=2ba. Never change or regenerate these files.
run_dir: .
device: cpu
max_seq_len: 16
global_train_batch_size: 2
max_duration: 4ba
model:
  name: hf_llama
  flavor: debug
  config_overrides: {hidden_size: 4, intermediate_size: 4, num_hidden_layers: 1, num_attention_heads: 1, num_key_value_heads: 1}
tokenizer: {name: tokenizer}  # a copy of the checkpoint's assets
train_loader: {name: text, dataset: {path: corpus.txt}}
optimizer: {name: decoupled_adamw, lr: 0.05}
scheduler: {name: linear_decay_with_warmup, t_warmup: 1ba, t_max: 8ba}
