model:
  name: hf_llama
  pretrained_model_name_or_path: five
tokenizer:
  name: tokenizer
train_loader:
  dataset:
    path: corpus.jsonl
  name: text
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
run_name: five
