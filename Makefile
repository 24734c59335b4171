PYTHON ?= python3
BIN := .venv/bin
# The benchmarks time watcher's start, and an installed one has its bytecode.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-trainer test-slurm lint score bench

demo: .venv/installed
	$(BIN)/watcher demo

test: .venv/installed-dev
	$(BIN)/pytest -n 4

test-trainer: .venv/installed-trainer .venv/installed-transformers-4
	$(BIN)/pytest -n 2 -m trainer tests/trainer

test-slurm: .venv/installed-trainer
	$(BIN)/pytest -m slurm tests/slurm

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

score: .venv/installed
	$(BIN)/python -m benchmarks.detection --ci

BENCHMARKS ?= check_speed growth history checkpoints logs printed why callback_cost guard_cost \
	run_cost fleet large_fleet 'large_fleet runs/*' logging_fleet slow_storage morning_check

bench: .venv/installed-trainer
	$(BIN)/pip install -q losslint==0.4.1
	set -f; for each in $(BENCHMARKS); do \
		echo "== $$each"; $(BIN)/python -m benchmarks.$$each || missed="$$missed [$$each]"; \
	done; test -z "$$missed" || { echo "Missed a target, or failed:$$missed"; exit 1; }

.venv/installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install -q -e '.[dev]'
	touch $@

.venv/installed-trainer: .venv/installed-dev
	$(BIN)/pip install -q torch==2.13.0 'transformers>=5,<6' accelerate lightning tensorboard trl datasets \
		wandb mlflow
	touch $@

# For a second Python, which borrows torch and the rest from the first and has no watcher.
.venv/installed-transformers-4: .venv/installed-trainer
	$(BIN)/pip install -q --upgrade --no-deps --target .venv/transformers-4 \
		transformers==4.46.3 'tokenizers>=0.20,<0.21' 'huggingface_hub<1'
	touch $@
