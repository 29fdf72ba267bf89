PYTHON ?= python3
TORCH ?= 2.13.0
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint

# The diff is the point of the demo, so "changes pending" (exit 1) is no failure.
demo: $(VENV)/.tool
	@$(BIN)/fs-migrate --diff legacy_examples; test $$? -le 1

test: $(VENV)/.torch-$(TORCH)
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist loadfile $(ARGS)

lint: $(VENV)/.torch-$(TORCH)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/.tool: setup.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -e .
	touch $@

# fairscale is a source package whose build imports torch, so torch comes first.
$(VENV)/.torch-$(TORCH): $(VENV)/.tool
	$(BIN)/python -m pip install -q torch==$(TORCH) numpy setuptools wheel
	$(BIN)/python -m pip install -q --no-build-isolation -e '.[fairscale,test,lint]'
	touch $@
