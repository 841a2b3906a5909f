# Fine-tunes FLAN-T5 with LoRA on pairs of prompt and response.
# variables.data is a file, or a folder of files, with lines like {"prompt": "...", "response": "..."}.
#
#   composer scripts/train.py yamls/recipes/t5_lora.yaml variables.data=my-pairs.jsonl

variables:
  data: pairs/
  model: google/flan-t5-small

run_name: t5-lora
max_seq_len: 256
global_train_batch_size: 16
max_duration: 3ep
save_interval: 1ep
save_num_checkpoints_to_keep: 1

model:
  name: hf_t5
  pretrained_model_name_or_path: ${variables.model}
  pretrained: true
  peft_config:
    peft_type: LORA
    task_type: SEQ_2_SEQ_LM
    r: 16
    lora_alpha: 32
    lora_dropout: 0.05
    target_modules: [q, v]

tokenizer:
  name: ${variables.model}

train_loader:
  name: finetuning
  dataset:
    path: ${variables.data}

optimizer:
  name: decoupled_adamw
  lr: 1.0e-3
  weight_decay: 0.0

scheduler:
  name: linear_decay_with_warmup
  t_warmup: 0.05dur

algorithms:
  gradient_clipping:
    clipping_type: norm
    clipping_threshold: 1.0
