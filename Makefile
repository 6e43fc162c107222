PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
READY = $(VENV)/.ready
PEERS = $(VENV)/.peers
DATA ?= data

.PHONY: demo test test-slow test-hub lint reference docs bench bench-attention bench-ideas bench-parts gpu-check

demo: $(READY)
	$(BIN)/plugformer ablate experiment=demo

test: $(READY)
	HF_HUB_OFFLINE=1 $(BIN)/pytest -n 2 --dist worksteal -m "not hub and not slow" $(OPTIONS)

test-slow: $(READY)
	HF_HUB_OFFLINE=1 $(BIN)/pytest -n 2 --dist worksteal -m "slow and not hub" $(OPTIONS)

test-hub: $(READY)
	$(BIN)/pytest -n 2 --dist worksteal -m hub $(OPTIONS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf .lint && mkdir -p .lint/plugformer
	cd .lint/plugformer && ln -s ../../plugformer/* ../../registry ../../components ../../plugins ../../conf .
	$(BIN)/mypy -p plugformer -m docs.generate_reference
	cd .lint && $(abspath $(BIN))/lint-imports --no-cache ../pyproject.toml

reference: $(READY)
	$(BIN)/python docs/generate_reference.py

docs: $(READY)
	$(BIN)/mkdocs build

bench: $(PEERS)
	$(BIN)/python benchmarks/speed.py --data "$(DATA)" $(PARTS)

bench-attention: $(READY)
	$(BIN)/python benchmarks/attention.py

bench-ideas: $(READY)
	$(BIN)/python benchmarks/ideas.py

bench-parts: $(READY)
	$(BIN)/python benchmarks/open_parts.py

gpu-check: $(PEERS)
	$(BIN)/python benchmarks/gpu_check.py --data "$(DATA)" $(STEPS)

$(PEERS): $(READY)
	$(BIN)/python -m pip install --quiet --editable ".[dev,bench]"
	touch $@

$(READY): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
