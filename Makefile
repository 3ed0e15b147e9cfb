PYTHON ?= python3
# `make setup FLOWER=1.26.1` installs that release of Flower in place of a current one, and
# leaves out the developers' tools, which conflict with it.
FLOWER :=
PACKAGES := $(if $(FLOWER),. 'flwr[simulation]==$(FLOWER)','.[dev]' 'flwr[simulation]>=1.42')
# The tested version of every package. `make setup LOCK=` takes the newest that fit instead.
LOCK := $(wildcard locks/flower-$(or $(FLOWER),1.42).txt)
# Compiling every installed module takes minutes, so Python does it for those that are imported.
LAZY := $(if $(PYTHONDONTWRITEBYTECODE),,--no-compile)
BIN := .venv/bin
INSTALLED := .venv/.installed$(FLOWER)

.PHONY: setup demo test test-slow lint lock stop

setup: $(INSTALLED)

$(INSTALLED): pyproject.toml $(LOCK)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "fedsight needs Python 3.11 or newer. Try: make PYTHON=python3.12 $(MAKECMDGOALS)")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install $(LAZY) $(addprefix --constraint ,$(LOCK)) --editable $(PACKAGES)
	@rm -f .venv/.installed*
	@touch $@

demo: setup
	$(BIN)/fedsight run --demo --method ga --out runs/demo-ga --overwrite
	$(BIN)/fedsight run --demo --method fedq --out runs/demo-fedq --overwrite

# Most of the time goes to starting processes, so files run side by side, with a thread each.
test: setup
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 3 --dist loadfile --no-loadscope-reorder

# Faults, a Ray cluster and real images. One at a time, since some wait on time limits.
test-slow: setup
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -m slow

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

# Brings the locks in line with pyproject.toml, for every system and Python. UPGRADE=1 also moves
# the versions that still fit. Flower installs uv.
COMPILE := $(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
	$(if $(UPGRADE),--upgrade) pyproject.toml --constraint -
lock:
	echo 'flwr==1.42.*' | $(COMPILE) --extra dev --output-file locks/flower-1.42.txt
	echo 'flwr==1.26.1' | $(COMPILE) --output-file locks/flower-1.26.1.txt

# Ends the SuperLink that `flwr run` leaves running for its next run.
stop:
	@$(BIN)/python -m fedsight.runtime.checkout . stop
