PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: soak demo test test-long test-gpu lint benchmark operators

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[hf,dev]"
	touch $@

demo: $(INSTALLED)
	$(BIN)/meshwright run -n 2 examples/finetune.py

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest

test-long: $(INSTALLED)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[launchers]"
	$(BIN)/pytest -m long

test-gpu: $(INSTALLED)
	$(BIN)/pytest -m gpu

benchmark: $(INSTALLED)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[benchmarks]"
	$(BIN)/python benchmarks/step.py
	$(BIN)/python benchmarks/pipeline.py
	$(BIN)/python benchmarks/interfaces.py
	$(BIN)/python benchmarks/picks.py
	$(BIN)/python benchmarks/planning.py
	$(BIN)/python benchmarks/step_times.py
	$(BIN)/python benchmarks/tensors.py
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/checkpoints.py

soak: $(INSTALLED)
	$(BIN)/python benchmarks/soak.py

operators: $(INSTALLED)
	$(BIN)/python -m tests.tensor.operator_database
