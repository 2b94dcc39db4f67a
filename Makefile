PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo quick test types develop test-gpu test-platforms bench docs

# These are written in Python, so that Windows can run them without make.
# For another torch than the one that tfm is developed on: make test TORCH=torch
demo quick test types develop:
	@$(PYTHON) .ci/tasks.py $@

test-gpu: develop
	$(BIN)/pytest -m gpu
	$(BIN)/python -m tests.benchmarks.bench_gpu

# Windows under Wine and ARM under qemu; .ci/emulate says what they need. For one: ON=arm
ON ?= windows arm
EMULATED ?= tests/platforms tests/model/test_device.py tests/model/kernels/test_compiled.py \
	tests/model/training/test_workers.py \
	tests/model/kernels/test_kernels.py::test_compiled_training_kernels_do_too
test-platforms:
	for platform in $(ON); do .ci/emulate $$platform -m pytest $(EMULATED) || exit 1; done

# DATA holds shakespeare/, multi30k/ and names.txt; docs/performance.md says where to get them.
# All of them take several hours. For some: make bench DATA=data ONLY="training generation"
ONLY ?= $(patsubst tests/benchmarks/bench_%.py,%,$(wildcard tests/benchmarks/bench_*.py))
bench: develop
	$(if $(DATA),,$(error Name the data folder: make bench DATA=path))
	for name in $(ONLY); do $(BIN)/python -m tests.benchmarks.bench_$$name "$(DATA)" || exit 1; done

docs: develop
	$(BIN)/python docs/commands.py
	$(BIN)/python docs/pictures.py
