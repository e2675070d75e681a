# A version or an interpreter's path. uv downloads the version if the machine lacks it.
PYTHON ?= $(shell cat .python-version)
UV := $(or $(shell command -v uv),.uv/bin/uv)
BIN := .venv/bin
CREATE_VENV := $(UV) venv .venv --quiet --seed --allow-existing --python $(PYTHON)
INSTALL := $(UV) pip install --quiet --python $(BIN)/python --constraints constraints.txt
RUNTIME_READY := .venv/.runtime-ready
READY := .venv/.ready
ORT_GPU = onnxruntime-gpu==$(shell sed -n 's/^onnxruntime==//p' constraints.txt)

export MLFLOW_DISABLE_TELEMETRY := true
export ORT_DISABLE_TELEMETRY := 1
# uv compiles no bytecode, so without a cache each import of torch would compile it again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-slow lint docs ui bench bench-accuracy bench-papers bench-gpu gpu

# Train on LGG and score its held-out patients.
run: $(RUNTIME_READY)
	$(BIN)/mocat train --dataset LGG
	test -f lgg/input.csv || $(BIN)/mocat data export LGG lgg
	$(BIN)/mocat-score --model registry:/mocat/candidate lgg/input.csv -o predictions.csv
	@head -n 6 predictions.csv
	@echo "The rest is in predictions.csv. To see the runs: make ui, then open http://127.0.0.1:5000"

test: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist worksteal

# Tests that download the cohorts, start servers or kill trainings.
test-slow: $(READY)
	$(BIN)/pytest -m slow --numprocesses 2 --dist worksteal

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Build the documentation site in site/. A broken link or anchor fails the build.
docs: $(READY)
	$(BIN)/mkdocs build --strict

ui: $(RUNTIME_READY)
	$(BIN)/mlflow ui

# Each benchmark resumes from .benchmarks/. Speed is compared with the commit BASELINE, if it is
# set, and otherwise with 092db36.
bench: $(READY)
	$(BIN)/python benchmarks/training.py
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/studies.py

bench-accuracy: $(READY) | $(UV)
	$(BIN)/python benchmarks/cohort_tasks.py
	$(UV) run --script --python $(BIN)/python benchmarks/peers.py
	$(BIN)/python benchmarks/tasks.py
	$(BIN)/python benchmarks/external.py

bench-papers: $(READY)
	$(BIN)/python benchmarks/papers.py

bench-gpu: $(READY)
	$(BIN)/python benchmarks/gpu.py

# The two onnxruntime packages overwrite each other's files, so this is a swap.
gpu: $(RUNTIME_READY)
	$(BIN)/pip download --no-deps --dest .venv/wheels $(ORT_GPU)
	$(BIN)/pip uninstall -y onnxruntime onnxruntime-gpu
	$(BIN)/pip install --find-links .venv/wheels $(ORT_GPU)

# In this directory, pyenv's `python` fails if the version in .python-version is not installed.
.uv/bin/uv:
	cd / && python3 -m venv "$(CURDIR)/.uv"
	.uv/bin/pip install --quiet uv

# That failure also ends uv's search before it downloads, so the second command skips the search.
$(BIN)/python: | $(UV)
	$(CREATE_VENV) || $(CREATE_VENV) --managed-python

$(RUNTIME_READY): pyproject.toml constraints.txt | $(BIN)/python $(UV)
	$(INSTALL) --editable .
	$(BIN)/python -m compileall -q mocat_mlops
	touch $@

# Adds the optional readers, and the tools for tests, lint and docs.
$(READY): $(RUNTIME_READY)
	$(INSTALL) --editable ".[dev]"
	touch $@
