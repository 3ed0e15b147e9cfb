PYTHON ?= python3
# `make setup FLOWER=1.26.1` installs that release of Flower in place of a current one, and
# leaves out the extras. The developers' tools conflict with it.
FLOWER :=
# Those that are small. `make dev` adds hf, video and the tools for tests and lint.
EXTRAS := dicom,nifti,onnx,open-clip,tensorboard
PACKAGES := $(if $(FLOWER),. 'flwr[simulation]==$(FLOWER)','.[$(EXTRAS)]' 'flwr[simulation]>=1.42')
# The tested version of every package. `make setup LOCK=` takes the newest that fit instead.
LOCK := $(wildcard locks/flower-$(or $(FLOWER),1.42).txt)
# On Linux, PyTorch's usual build brings gigabytes for NVIDIA's GPUs. A machine without their driver
# tries this index first. `make setup CPU_INDEX=` takes the usual build anyway.
CPU_INDEX ?= $(if $(filter Linux,$(shell command -v nvidia-smi || uname)),https://download.pytorch.org/whl/cpu)
# Compiling every installed module takes minutes, so Python does it for those that are imported.
LAZY := $(if $(PYTHONDONTWRITEBYTECODE),,--no-compile)
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install $(LAZY) $(addprefix --constraint ,$(LOCK))
INSTALLED := .venv/.installed$(FLOWER)

.PHONY: setup dev demo test test-slow lint lock gpu-pack gpu-check stop

setup: $(INSTALLED)

$(INSTALLED): pyproject.toml $(LOCK)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "fedsight needs Python 3.11 or newer. Try: make PYTHON=python3.12 $(MAKECMDGOALS)")'
	$(PYTHON) -m venv .venv
ifneq ($(CPU_INDEX),)
	$(INSTALL) --index-url $(CPU_INDEX) --retries 0 --timeout 10 --no-deps torch torchvision \
		|| echo "The error above only means that the build for CPUs is out of reach. Taking the usual one."
endif
	$(INSTALL) --editable $(PACKAGES)
	@rm -f .venv/.installed*
	@touch $@

dev: .venv/.installed-dev

.venv/.installed-dev: $(INSTALLED)
	$(INSTALL) --editable '.[dev]'
	@touch $@

demo: setup
	$(BIN)/fedsight run --demo --method ga --out runs/demo-ga --overwrite
	$(BIN)/fedsight run --demo --method fedq --out runs/demo-fedq --overwrite

# Most of the time goes to starting processes, so files run side by side, with a thread each.
test: dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 3 --dist loadfile --no-loadscope-reorder

# Faults, a Ray cluster and real images. One at a time, since some wait on time limits.
test-slow: dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -m slow

lint: dev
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

# A machine with a GPU may have no network, so `gpu-pack` fetches what it lacks beforehand.
GPU_PACK := build/gpu-pack
GPU_PYTHON := 3.12
gpu-pack:
	rm -rf $(GPU_PACK)
	$(PYTHON) -m pip download --quiet --no-deps --only-binary :all: --python-version $(GPU_PYTHON) \
		$(foreach tag,2014 _2_17 _2_27 _2_28,--platform manylinux$(tag)_x86_64) \
		--constraint locks/flower-1.42.txt --requirement benchmarks/gpu/pack.txt --dest $(GPU_PACK)
	$(PYTHON) -m pip wheel --quiet --no-deps --wheel-dir $(GPU_PACK) .
	@du -sh $(GPU_PACK)

# It installs nothing. Without `make dev`, it takes the machine's own PyTorch and the pack.
gpu-check:
	$(if $(wildcard $(BIN)/pytest),$(BIN)/python -m benchmarks.gpu,$(PYTHON) -m benchmarks.gpu --pack $(GPU_PACK)) $(FLAGS)

# Ends the SuperLink that `flwr run` leaves running for its next run.
stop:
	@$(BIN)/python -m fedsight.runtime.checkout . stop
