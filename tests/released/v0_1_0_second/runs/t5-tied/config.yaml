model:
  name: hf_t5
  pretrained_model_name_or_path: models/t5
tokenizer:
  name: tokenizer
train_loader:
  name: text_denoising
  dataset:
    path: corpus.jsonl
optimizer:
  name: muon
  lr: 0.02
  weight_decay: 0.1
  scale_parameter: true
scheduler:
  name: wsd
  t_warmup: 1ba
max_seq_len: 32
max_duration: 7ba
global_train_batch_size: 4
run_dir: runs/t5-tied
device: cpu
run_name: t5-tied
