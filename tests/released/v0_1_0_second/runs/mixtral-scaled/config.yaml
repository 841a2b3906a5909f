model:
  name: hf_decoder
  pretrained_model_name_or_path: models/mixtral
tokenizer:
  name: tokenizer
train_loader:
  name: text
  dataset:
    path: corpus.jsonl
optimizer:
  name: adamw_scaled
  lr: 0.05
scheduler:
  name: wsd
  t_warmup: 1ba
max_seq_len: 32
max_duration: 7ba
global_train_batch_size: 4
run_dir: runs/mixtral-scaled
device: cpu
run_name: mixtral-scaled
