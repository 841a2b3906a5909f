"""A valid config as text, for tests that change a line of it. Parsing it needs no file but itself."""

import pytest

from foundry_ext.config import load_config
from foundry_ext.errors import ConfigError

VALID = """\
variables:
  length: 64
model:
  name: hf_t5
  flavor: debug
  z_loss: 1.0e-4
tokenizer:
  name: some/tokenizer
train_loader:
  name: text_denoising
  dataset:
    path: builtin:python-docs
    max_seq_len: ${variables.length}
    shuffle: true
optimizer:
  name: decoupled_adamw
  lr: 0.0003
scheduler:
  name: cosine_with_warmup
  t_warmup: 10ba
max_seq_len: ${variables.length}
max_duration: 1000ba
global_train_batch_size: 1000
"""


def load(folder, text=VALID, *overrides):
    file = folder / "run.yaml"
    file.write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_config(file, overrides)


def mistakes(folder, text=VALID, *overrides):
    """The lines of the error, one per mistake, with the file's folder left out."""
    with pytest.raises(ConfigError) as caught:
        load(folder, text, *overrides)
    lines = [line.strip() for line in str(caught.value).replace(f"{folder}/", "").splitlines()]
    return lines[1:] or lines
