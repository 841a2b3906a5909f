PYTHON ?= $(shell command -v python3.11 || command -v python3)
YAML ?= yamls/t5_tpu.yaml
# On a TPU machine: make train EXTRAS=tpu,peft
EXTRAS ?= xla,peft,tensorboard,dev
BIN := .venv/bin
INSTALLED := .venv/.installed-$(EXTRAS)

.PHONY: install train test test-quick lint

install: $(INSTALLED)

$(INSTALLED): setup.py constraints.txt
	@$(PYTHON) scripts/check_python.py
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[$(EXTRAS)]'
	@touch $@

train: install
	$(BIN)/composer scripts/train.py $(YAML)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: lint
	$(BIN)/pytest -n 2 --dist loadfile

test-quick: install
	$(BIN)/pytest -n 2 --dist loadfile -m 'not slow'
