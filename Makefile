# By default, a suitable Python is looked for, and fetched if there is none.
python = $(or $(PYTHON),$(shell python3 scripts/find_python.py $(XLA_FLAG)),$(error No suitable Python))
YAML ?= yamls/t5_tpu.yaml
BIN := .venv/bin

# make install TORCH=2.14.1 installs that torch, without XLA. Later commands keep that torch.
DEFAULT_TORCH := 2.9.0
TORCH ?= $(or $(shell cut -d' ' -f1 .venv/.installed 2>/dev/null),$(DEFAULT_TORCH))
ifeq ($(TORCH),$(DEFAULT_TORCH))
EXTRAS ?= foundry,xla,peft,eval,float8,tensorboard,dev
else
EXTRAS ?= foundry,peft,eval,float8,tensorboard,dev
XLA_FLAG := --no-xla
endif
WANTED := $(TORCH) $(EXTRAS) $(shell cat setup.py constraints.txt foundry_ext/uv.toml | cksum) $(CURDIR)

.PHONY: install train lint test test-quick

install:
ifneq ($(shell cat .venv/.installed 2>/dev/null),$(WANTED))
	@python=$(python) && $$python scripts/check_python.py $(XLA_FLAG) && \
		(test -x $(BIN)/python || $$python -m venv .venv)
	$(BIN)/python -m foundry_ext.install $(EXTRAS) --torch $(TORCH) --lock constraints.txt
	@echo '$(WANTED)' > .venv/.installed
endif
	@true

train: install
	$(BIN)/composer scripts/train.py $(YAML)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

test: lint
	$(BIN)/pytest -n 2 --dist loadfile

# The core of each package, in about a minute.
QUICK := tests/attention/test_decoder.py tests/attention/test_t5.py tests/ops/test_head_loss.py \
	tests/models/test_loss.py tests/models/test_overrides.py tests/data/test_files.py tests/data/test_denoising.py \
	tests/data/test_conversations.py tests/config/test_parsing.py tests/optim/test_optimizers.py \
	tests/checkpoint/test_folder.py tests/training/test_step.py tests/released/test_runs.py

test-quick: install
	$(BIN)/pytest -n 2 --dist loadfile -m 'not slow' $(QUICK)
