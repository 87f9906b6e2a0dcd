PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PYTEST = $(BIN)/python -m pytest -q -n 2 --dist loadfile
INSTALL = $(BIN)/python -m pip install -q -c constraints.txt

.PHONY: run test test-slow test-cluster test-gpu test-hydra-1.4 test-wheel lint benchmark campaign

run: $(VENV)/.run
	$(BIN)/python launch.py -l

test: $(VENV)/.dev
	$(PYTEST) -rs -m "not slow"

# What `make test` leaves out for time: the frameworks, Hydra's launcher suite, long sweeps, injected faults.
test-slow: $(VENV)/.dev
	$(PYTEST) -m "slow and not cluster"

# Needs root on Debian: it installs Slurm, and makes network namespaces for the cluster's hosts.
test-cluster: $(VENV)/.dev
	tests/cluster/with-lab env REQUIRE_CLUSTER=1 $(BIN)/python -m pytest -q -m cluster

test-gpu: $(VENV)/.dev
	$(BIN)/python -m pytest -q -rs -m gpu

test-hydra-1.4:
	$(PYTHON) -m venv .venv-hydra-1.4
	.venv-hydra-1.4/bin/python -m pip install -q torch==2.13.0 "hydra-core>=1.4.0rc3,<1.5" \
		"hydra-submitit-launcher>=1.4.0rc3" "hydra-optuna-sweeper>=1.4.0rc3" "hydra-colorlog>=1.4.0rc3" -e ".[test]"
	.venv-hydra-1.4/bin/python -m pytest -q -n 2 --dist loadfile -m "not cluster" -k "not slow or compat"

test-wheel:
	tests/check-wheel $(PYTHON)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(VENV)/.dev
	$(BIN)/python benchmarks/run.py

campaign: $(VENV)/.dev
	$(BIN)/python tests/campaign.py --faults 200

$(VENV)/.run: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) -e .
	touch $@

$(VENV)/.dev: $(VENV)/.run
	$(INSTALL) -e ".[test,lint]"
	touch $@
