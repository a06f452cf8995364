BIN := .venv/bin
READY := .venv/.installed
DEMO_READY := .venv/.installed-demo

.PHONY: demo test test-install test-versions lint bench cuda cuda-tests cuda-bench cuda-rehearsal

demo: $(DEMO_READY)
	$(BIN)/python examples/embed.py

# Many tests start a Python, which wants bytecode. A reference's spinning threads would slow the other worker.
test: $(READY)
	$(BIN)/python -m compileall -q src
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n 2

test-install:
	.ci/install

test-versions:
	.ci/versions lowest
	.ci/versions newest

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# For example: make bench ARGS="minilm --tokens 1x16 8x128"
# OpenVINO's only other dependency is its telemetry, which it runs without. Of the other wheels, only
# the ONNX files are used.
bench: $(READY)
	$(BIN)/pip install --quiet --no-deps openvino==2026.5.1 magika==1.0.3 rapidocr==3.10.0 silero-vad==6.3
	$(BIN)/python benchmarks/compare.py $(ARGS)

# The tests and the benchmark that need an NVIDIA GPU. It installs nothing, so that it runs offline:
# name a Python whose PyTorch has CUDA, as in `make cuda PYTHON=python3`.
PYTHON ?= $(if $(wildcard $(BIN)/python),$(BIN)/python,python3)
CUDA_TESTS := tests/relax/op/test_lowerings_on_gpus.py tests/autoschedule/gpu tests/runtime/gpu \
	tests/integrations/test_gpu.py tests/codegen/test_arithmetic.py \
	tests/passes/test_devices.py tests/passes/test_random_graphs.py \
	tests/schedule/test_gpu_fuzz.py tests/lowering/gpu tests/lowering/test_random_programs.py \
	tests/autoschedule/test_random_kernels.py tests/frontend/torch/test_writes.py \
	tests/schedule/test_intrinsics.py tests/passes/test_quantize_weights.py
cuda-tests cuda-bench: export PYTHONPATH := $(CURDIR)/src$(if $(PYTHONPATH),:$(PYTHONPATH))
cuda-bench: export TREADLE_CACHE_DIR := $(CURDIR)/build/cache
cuda:
	$(MAKE) --keep-going --jobs=1 cuda-tests cuda-bench

# NVRTC takes minutes over the operator table, so its tests are shared out one by one.
cuda-tests:
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -q -m cuda -n logical --maxprocesses 16 --dist worksteal \
		$(CUDA_TESTS)

cuda-bench:
	$(PYTHON) benchmarks/gpu.py $(ARGS)

cuda-rehearsal:
	.ci/versions cuda12
	.ci/versions cuda13

$(DEMO_READY): pyproject.toml
	python3 -m venv .venv
	$(BIN)/pip install --quiet -e '.[check]' 'tokenizers<1'
	touch $@

$(READY): pyproject.toml requirements-dev.txt
	python3 -m venv .venv
	$(BIN)/pip install --quiet -r requirements-dev.txt -e .
	touch $@
