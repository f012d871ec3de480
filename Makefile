PYTHON ?= python3
BIN := .venv/bin
RENDERS := $(BIN)/python -c "from navstress.sim.rendering import backend; backend.initialize_backend()" 2>/dev/null
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)

.PHONY: setup setup-dev demo test test-docs bench

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c "import sys; sys.exit(None if sys.version_info >= (3, 15) else 'navstress needs Python 3.15 or newer. Name one: make PYTHON=python3.15')"
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --constraint constraints.txt --editable ".[dev]"
	touch $@

# pip compiles no bytecode for an editable install, so under PYTHONDONTWRITEBYTECODE every process would compile it.
# LLVM is installed only where the renderer finds none that works.
setup: .venv/installed
	$(BIN)/python -m compileall -q src
	@$(RENDERS) || { \
		if command -v apt-get >/dev/null; then \
			$(SUDO) apt-get update && $(SUDO) apt-get install --yes \
				"$$(apt-cache search --names-only '^libllvm(1[89]|2[0-2])$$' | cut -d' ' -f1 | sort | tail -n 1)"; \
		elif command -v brew >/dev/null; then brew install llvm; fi; \
		$(BIN)/navstress doctor; }

setup-dev: setup .venv/installed-dev

demo: setup
	$(BIN)/navstress demo

test: setup-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

test-docs: setup-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 -m examples tests/integration/test_docs.py

# OPTIONS are those of the script, such as --small.
bench: setup-dev
	$(BIN)/pip install --constraint constraints.txt --editable ".[bench]"
	$(BIN)/python benchmarks/run_all.py $(OPTIONS)
