PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
# One more process than 2 cores, since the cluster's tests mostly wait.
PARALLEL := --numprocesses 3 --dist worksteal
PYTEST := $(BIN)/python -m compileall -q src && $(BIN)/pytest $(PARALLEL)
QUICK := test_docs.py test_files.py test_options.py test_structure.py test_units.py test_validation.py \
	cli/test_main.py cluster/membership cluster/telemetry cocoa datasets fleet flower report/runs \
	rounds/screening rounds/test_tracker.py runs runtime selection splitting/models splitting/plan \
	simulation/test_api.py simulation/test_grid.py simulation/test_legacy_api.py simulation/test_message_api.py \
	simulation/test_stored.py simulation/time simulation/sweeps/test_grid.py simulation/sweeps/test_summary.py
# The oldest version of Flower that Umbel supports, and one halfway to that of constraints.txt.
OLD_FLOWERS ?= 1.22.0 1.31.0
ON_OLD_FLOWER := flower rounds stock/test_strategy.py cli/test_main.py cluster/demo/test_local_run.py \
	simulation/test_grid.py simulation/test_legacy_api.py simulation/test_message_api.py simulation/test_privacy.py \
	simulation/scripts/test_api.py::test_server_knows_a_client_by_the_cid_that_its_function_gets \
	simulation/scripts/test_api.py::test_script_gets_its_history_and_its_strategy_back_and_needs_no_ray

.PHONY: demo quick test old-flowers lint bench clean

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
	@scripts/require c++ g++
	@scripts/require arm-none-eabi-gcc gcc-arm-none-eabi
	@scripts/require /usr/include/newlib/string.h libnewlib-arm-none-eabi
	@scripts/require qemu-system-arm qemu-system-arm
	@scripts/require arduino-builder arduino-builder
	@scripts/require /usr/share/arduino/hardware/arduino/avr arduino-core-avr
	@scripts/require /usr/include/simavr/sim_avr.h libsimavr-dev
	@scripts/require chromium chromium
	$(PYTEST)
	@$(MAKE) --no-print-directory old-flowers

old-flowers: $(OLD_FLOWERS:%=$(VENV)/flwr-%/.ready)
	@set -e; for version in $(OLD_FLOWERS); do echo "Flower $$version"; \
	$(VENV)/flwr-$$version/bin/python -m pytest --quiet $(PARALLEL) $(addprefix tests/,$(ON_OLD_FLOWER)); done

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev
	@scripts/require ip iproute2 --linux-only
	@scripts/require etcd etcd-server
	@scripts/require /usr/share/datasets/fashion-mnist dataset-fashion-mnist
	@scripts/require /usr/share/doc/libfaketime libfaketime --linux-only
	@scripts/require cc gcc
	@scripts/require arm-none-eabi-gcc gcc-arm-none-eabi
	@scripts/require /usr/include/newlib/string.h libnewlib-arm-none-eabi
	@scripts/require qemu-system-arm qemu-system-arm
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

# An environment on top of the main one. It holds only that Flower, and the older libraries that it pins.
$(VENV)/flwr-%/.ready: $(VENV)/.dev
	$(BIN)/python -m venv --clear --without-pip $(@D)
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
	> "$$($(@D)/bin/python -c 'import site; print(site.getsitepackages()[0])')/main.pth"
	$(@D)/bin/python -m pip install --quiet --no-warn-conflicts --editable . flwr==$*
	@touch $@
