PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# Tests spend half their time waiting, so two cores have work for four.
WORKERS ?= 4
LABS = 3
PYTEST = $(BIN)/python -m pytest -q --dist loadgroup
INSTALL = $(BIN)/python -m pip install -q $(PIP_FLAGS) -c constraints.txt
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run docs reference test test-slow test-cluster test-long test-checks test-gpu test-cpython test-conformance-1.4 test-hydra-1.4 test-wheel lint test-newest-slurm benchmark campaign campaign-cluster stopped-fits stopped-fits-transformers-4

run: $(VENV)/.run
	$(BIN)/python launch.py -l

test: $(VENV)/.dev
	$(PYTEST) -n $(WORKERS) -rs -m "not slow and not long and not cluster"

# What `make test` leaves out for time: hangs, loader workers, training, the frameworks, searches, injected faults.
test-slow: $(VENV)/.dev
	$(PYTEST) -n $(WORKERS) -m "slow and not cluster and not long"

# Needs root on Debian: it installs Slurm, and makes network namespaces for the cluster's hosts.
test-cluster: $(VENV)/.dev
	LABS=$(LABS) tests/cluster/with-lab env REQUIRE_CLUSTER=1 $(PYTEST) -n $(LABS) -m "cluster and not long"

test-newest-slurm: $(VENV)/.dev
	tests/cluster/fetch-slurm sid $(VENV)/slurm
	SLURM_ROOT=$(abspath $(VENV))/slurm $(MAKE) test-cluster

# What CI leaves out for time. It needs the cluster too.
test-long: $(VENV)/.dev
	tests/cluster/with-lab env REQUIRE_CLUSTER=1 $(BIN)/python -m pytest -q -m long

test-checks: $(VENV)/.dev
	$(BIN)/python -m pytest -q tests/checks

test-gpu: $(VENV)/.dev
	$(BIN)/python tests/gpu_report.py

# CPython's own tests, under plain Python and as a rank. On Debian they are in libpython3.11-testsuite.
test-cpython: $(VENV)/.run
	$(BIN)/python tests/cpython.py

test-conformance-1.4: $(VENV)/.dev
	$(BIN)/python -m pip install -q --upgrade --target $(VENV)/hydra-1.4 "hydra-core>=1.4.0rc3,<1.5"
	PYTHONPATH=$(abspath $(VENV))/hydra-1.4 $(BIN)/python -m pytest -q -m "not long" tests/plugin/test_conformance.py tests/job/patches/test_composing.py

test-hydra-1.4:
	$(PYTHON) -m venv .venv-hydra-1.4
	.venv-hydra-1.4/bin/python -m pip install -q torch==2.13.0 "hydra-core>=1.4.0rc3,<1.5" \
		"hydra-submitit-launcher>=1.4.0rc3" "hydra-optuna-sweeper>=1.4.0rc3" "hydra-colorlog>=1.4.0rc3" -e ".[test]"
	.venv-hydra-1.4/bin/python -m pytest -q -n $(WORKERS) --dist loadgroup -m "not cluster and not long" -k "not slow or plugin"

test-wheel:
	tests/check-wheel $(PYTHON)

# The site goes to site/. A broken link or anchor is an error.
docs: $(VENV)/.dev
	$(BIN)/sphinx-build -q --fail-on-warning --fresh-env docs site

# Rewrites the pages on commands, settings and the API from the source. A test fails until that is done.
reference: $(VENV)/.dev
	$(BIN)/python docs/make_reference.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs root, for the test cluster. Without that, `python benchmarks/run.py` runs all but the rows for Slurm.
# The stock launcher needs its sweep to fit in one array.
benchmark: $(VENV)/.dev
	ARRAY_SIZE=1001 tests/cluster/with-lab $(BIN)/python benchmarks/run.py

campaign: $(VENV)/.dev
	$(BIN)/python tests/campaign.py --faults 1000

campaign-cluster: $(VENV)/.dev
	tests/cluster/with-lab $(BIN)/python tests/storm.py --faults 300
	tests/cluster/with-lab $(BIN)/python tests/held_storm.py --faults 100

stopped-fits: $(VENV)/.dev
	$(BIN)/python tests/stopped_fits.py $$(mktemp -d) 0 300

# Two seeds in three are the Trainer's.
stopped-fits-transformers-4: $(VENV)/.dev
	$(BIN)/python -m pip install -q --upgrade --no-deps --target $(VENV)/transformers-4 -r tests/transformers-4.txt
	PYTHONPATH=$(abspath $(VENV))/transformers-4 $(BIN)/python tests/stopped_fits.py $$(mktemp -d) 1 138 3
	PYTHONPATH=$(abspath $(VENV))/transformers-4 $(BIN)/python tests/stopped_fits.py $$(mktemp -d) 2 138 3

$(VENV)/.run: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) -e .
	touch $@

$(VENV)/.dev: $(VENV)/.run
	$(INSTALL) -e ".[test,lint,docs]"
	$(BIN)/python -m pip install -q --upgrade --no-deps --target $(VENV)/sweeper -r tests/sweeper.txt
	touch $@
