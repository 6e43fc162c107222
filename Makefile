# Debian builds Python with profile-guided optimisation, and pyenv does not. Compiled models need its headers too.
DEBIANS = /usr/bin/$(shell python3 -c 'import sys; print("python%d.%d" % sys.version_info[:2])')
PYTHON ?= $(shell test -x $(DEBIANS)-config && $(DEBIANS) -c 'import ensurepip' 2>/dev/null && echo $(DEBIANS) || echo python3)
# Or each process that a test starts would compile plugformer's modules again.
unexport PYTHONDONTWRITEBYTECODE
VENV ?= .venv
BIN = $(VENV)/bin
READY = $(VENV)/.ready
PEERS = $(VENV)/.peers
DATA ?= data
CUDA_VENV ?= .venv-cuda
CUDA_READY = $(CUDA_VENV)/.ready
CUDA_TORCH ?= 2.14.1
SIMULATED = $(CUDA_VENV)/bin/python tests/simulated_card
CARDS ?= t4 a100 rtx3090 h100
CUDA_TESTS ?= cuda
site_packages = $$($(CUDA_VENV)/bin/python -c \
	'import sysconfig; print(sysconfig.get_path("purelib", vars={"base": "$(abspath $1)"}))')

.PHONY: demo test test-slow test-hub test-slurm test-cuda lint reference docs bench bench-cuda bench-attention bench-ideas bench-parts bench-shards gpu-check

demo: $(READY)
	$(BIN)/plugformer ablate experiment=demo

test: $(READY)
	HF_HUB_OFFLINE=1 $(BIN)/pytest -n 2 --dist worksteal -m "not hub and not slow and not slurm" $(OPTIONS)

test-slow: $(READY)
	HF_HUB_OFFLINE=1 $(BIN)/pytest -n 2 --dist worksteal -m "slow and not hub" $(OPTIONS)

test-hub: $(READY)
	$(BIN)/pytest -n 2 --dist worksteal -m hub $(OPTIONS)

test-slurm: $(READY) /usr/sbin/slurmctld
	HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1 $(BIN)/pytest -m slurm tests/plugformer/sweeps/test_on_slurm.py $(OPTIONS)

test-cuda: $(CARDS:%=test-cuda-%)

# The slow tests mostly interpret Inductor's kernels, which one card is enough for.
# pytest exits with 5 if the selection is empty, as it may be when one file is named.
test-cuda-%: $(READY) $(CUDA_READY)
	HF_HUB_OFFLINE=1 $(SIMULATED) --card $* -m pytest -n 2 --dist worksteal \
		-m "($(CUDA_TESTS)) and not builds_kernels and not hub $(if $(filter h100,$*),,and not slow)" \
		$(OPTIONS) || test $$? = 5
	HF_HUB_OFFLINE=1 $(SIMULATED) --card $* --kernels compile -m pytest -n 2 --dist worksteal \
		-m "($(CUDA_TESTS)) and builds_kernels" $(OPTIONS) || test $$? = 5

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

bench-cuda: $(READY) $(CUDA_READY)
	$(SIMULATED) --card h100 --kernels skip benchmarks/cuda_step.py $(PARTS)
	$(if $(PARTS),,$(SIMULATED) --card h100 benchmarks/cuda_step.py)

bench-attention: $(READY)
	$(BIN)/python benchmarks/attention.py

bench-ideas: $(READY)
	$(BIN)/python benchmarks/ideas.py

bench-parts: $(READY)
	$(BIN)/python benchmarks/open_parts.py
	$(BIN)/python benchmarks/sparsity.py
	$(BIN)/python benchmarks/chosen_tokens.py

bench-shards: $(READY)
	$(BIN)/python benchmarks/shard_memory.py

gpu-check: $(PEERS)
	$(BIN)/python benchmarks/gpu_check.py --data "$(DATA)" $(STEPS)

# The packages' own services start no Slurm without /etc/slurm/slurm.conf. On a cluster they could, or upgrade it.
/usr/sbin/slurmctld:
	@if command -v sbatch || test -e /etc/slurm/slurm.conf; then \
		echo "This machine has a Slurm of its own, so nothing is installed. Use another machine."; exit 1; fi
	apt-get update && apt-get install --yes --no-install-recommends slurmctld slurmd slurm-client munge

# It has PyTorch's CUDA build and fla of its own, and finds every other package in $(VENV). The two can be installed at once.
$(CUDA_READY): pyproject.toml
	command -v gcc || { apt-get update && apt-get install --yes gcc libc6-dev; }
	$(PYTHON) -m venv --clear $(CUDA_VENV)
	$(CUDA_VENV)/bin/python -m pip install --quiet --no-compile torch==$(CUDA_TORCH) fla-core==0.6.2
	echo "import site; site.addsitedir('$(call site_packages,$(VENV))')" \
		>"$(call site_packages,$(CUDA_VENV))/other-packages.pth"
	touch $@

$(PEERS): $(READY)
	$(BIN)/python -m pip install --quiet --use-pep517 --editable ".[dev,bench]"
	touch $@

$(READY): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --use-pep517 --editable ".[dev]"
	touch $@
