# Continues pretraining SmolLM2-135M on your own text, for one pass over it.
#
#   composer scripts/train.py yamls/recipes/smollm2_continued.yaml variables.data=my-corpus/

variables:
  data: corpus/
  model: HuggingFaceTB/SmolLM2-135M

run_name: smollm2-continued
max_seq_len: 1024
global_train_batch_size: 16
device_train_microbatch_size: 1   # suits a laptop; raise it on an accelerator
max_duration: 1ep
eval_first: true
eval_interval: 200ba
save_interval: 200ba
save_num_checkpoints_to_keep: 2

model:
  name: hf_llama
  pretrained_model_name_or_path: ${variables.model}
  pretrained: true
  init_device: mixed

tokenizer:
  name: ${variables.model}

train_loader:
  name: text
  dataset:
    path: ${variables.data}
    eval_fraction: 0.01

optimizer:
  name: decoupled_adamw
  lr: 1.0e-4
  weight_decay: 1.0e-6

scheduler:
  name: cosine_with_warmup
  t_warmup: 0.05dur
  alpha_f: 0.1

algorithms:
  gradient_clipping:
    clipping_type: norm
    clipping_threshold: 1.0
