PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test types develop test-gpu test-platforms bench docs

# These are written in Python, so that Windows can run them without make.
# For another torch than the one that tfm is developed on: make test TORCH=torch
demo test types develop:
	@$(PYTHON) .ci/tasks.py $@

test-gpu: develop
	$(BIN)/pytest -m gpu
	$(BIN)/python -m tests.benchmarks.bench_gpu

# Windows under Wine and ARM under qemu; .ci/emulate says what they need. For one: ON=arm
ON ?= windows arm
EMULATED ?= tests/platforms tests/model/test_device.py $(wildcard tests/model/kernels)
test-platforms:
	for platform in $(ON); do .ci/emulate $$platform -m pytest $(EMULATED) || exit 1; done

# DATA holds shakespeare/ and multi30k/; docs/performance.md says where to get them.
# All of them take about three hours. For some: make bench DATA=data ONLY="training generation"
ONLY ?= startup training recurrent generation attention demos tokenizer limits finetuning kills translation gpu
bench: develop
	$(if $(DATA),,$(error Name the data folder: make bench DATA=path))
	for name in $(ONLY); do $(BIN)/python -m tests.benchmarks.bench_$$name "$(DATA)" || exit 1; done

docs: develop
	$(BIN)/python docs/commands.py
	$(BIN)/python docs/pictures.py
