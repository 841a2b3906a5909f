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
  kwargs:
    chat_template: '{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor
      %}{% if add_generation_prompt %}assistant:{% endif %}'
train_loader:
  name: finetuning
  dataset:
    path: chats.jsonl
    packing: true
optimizer:
  name: decoupled_adamw
  lr: 0.02
scheduler:
  name: wsd
  t_warmup: 1ba
max_seq_len: 128
max_duration: 7ba
global_train_batch_size: 4
run_dir: runs/llama-chats
device: cpu
run_name: llama-chats
