PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile
QUICK := test_units.py test_files.py test_docs.py datasets fleet flower profiling runs selection runtime simulation/pool \
	rounds/screening/test_screen.py rounds/test_tracker.py planning/test_scenario_file.py report/runs/test_run_page.py \
	splitting/plan/test_file.py cluster/telemetry cli/test_main.py simulation/test_api.py

.PHONY: demo quick test lint bench clean

demo: $(VENV)/.base
	@app="$$(mktemp -d)" && trap 'rm -rf "$$app"' EXIT && \
	$(BIN)/umbel new "$$app/demo" >/dev/null && $(BIN)/umbel simulate "$$app/demo" --clients 100

quick: $(VENV)/.dev
	$(PYTEST) $(addprefix tests/,$(QUICK))

test: lint
	@scripts/require ip iproute2 --linux-only
	@scripts/require etcd etcd-server
	@scripts/require cc gcc
	@scripts/require avr-gcc gcc-avr
	@scripts/require /usr/lib/avr/include/stdint.h avr-libc
	@scripts/require simavr simavr
	@scripts/require chromium chromium
	$(PYTEST)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev
	@scripts/require ip iproute2 --linux-only
	@scripts/require etcd etcd-server
	@scripts/require /usr/share/datasets/fashion-mnist dataset-fashion-mnist
	@scripts/require chromium chromium
	$(BIN)/python -m benchmarks $(ARGS)

clean:
	rm -rf $(VENV) build dist .hypothesis .*_cache

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
	{ echo "Umbel needs Python 3.11 or later; name one, as in: make PYTHON=python3.12"; exit 1; }
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || scripts/require - python3-venv
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	@touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[dev]'
	@touch $@ $(VENV)/.base
