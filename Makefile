# By default, a suitable Python is looked for, and fetched if there is none.
python_for = $(or $(PYTHON),$(shell python3 scripts/find_python.py $(1)),$(error No suitable Python))
make_venv = python=$(call python_for,$(2)) && $$python scripts/check_python.py $(2) && \
	(test -x $(1)/bin/python || $$python -m venv $(1))
YAML ?= yamls/t5_tpu.yaml
# tpu-compile has all that a TPU needs too. For a smaller install there: make train EXTRAS=tpu,peft
EXTRAS ?= xla,peft,eval,float8,tensorboard,dev,tpu-compile
BIN := .venv/bin
INSTALLED := .venv/.installed-$(EXTRAS)
PIP_INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --editable
comma := ,

# A newer torch, without XLA: make test-torch TORCH=2.11.0 PYTHON=python3.12
TORCH ?= 2.11.0
TORCH_VENV ?= .venv-torch-$(TORCH)
TORCH_EXTRAS ?= peft,eval,tensorboard,dev

.PHONY: install train test test-quick lint install-torch test-torch

install: $(INSTALLED)

$(INSTALLED): setup.py constraints.txt
	$(call make_venv,.venv)
	$(PIP_INSTALL) '.[$(subst $(comma)tpu-compile,,$(EXTRAS))]'
# libtpu is built for x86-64 alone and some package mirrors refuse it, so the install stands without it.
ifneq ($(findstring $(comma)tpu-compile,$(EXTRAS)),)
	$(PIP_INSTALL) '.[tpu-compile]' || echo "WARNING: tpu-compile is not installed." \
		"TPUs and check --compile won't work, and their tests are skipped. All else is ready." >&2
endif
	@touch $@

train: install
	$(BIN)/composer scripts/train.py $(YAML)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

test: lint
	$(BIN)/pytest -n 2 --dist loadfile

test-quick: install
	$(BIN)/pytest -n 2 --dist loadfile -m 'not slow'

# Composer and Foundry pin torch. pip can't override a pin, and uv can. torchvision comes first,
# because the override would also lift the pin that matches it to torch.
install-torch:
	$(call make_venv,$(TORCH_VENV),--no-xla)
	$(TORCH_VENV)/bin/python -m pip install uv
	$(TORCH_VENV)/bin/uv pip install --python $(TORCH_VENV)/bin/python torch==$(TORCH) torchvision
	printf 'torch==$(TORCH)\ntorchvision\n' > $(TORCH_VENV)/overrides.txt
	grep -Ev '^(torch|torchvision|triton|nvidia-.*)==' constraints.txt > $(TORCH_VENV)/constraints.txt
	$(TORCH_VENV)/bin/uv pip install --python $(TORCH_VENV)/bin/python --editable '.[$(TORCH_EXTRAS)]' \
		--override $(TORCH_VENV)/overrides.txt --constraint $(TORCH_VENV)/constraints.txt --compile-bytecode

test-torch: install-torch
	$(TORCH_VENV)/bin/python -m pytest -n 2 --dist loadfile
