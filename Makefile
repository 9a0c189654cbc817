# Each target sets up what it needs in .venv. All it takes is Python 3.11+ and make.

PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

# One more than there are cores, since many tests wait for other processes.
WORKERS ?= $(shell expr $$(getconf _NPROCESSORS_ONLN) + 1)

# The tests start hundreds of processes, and each would compile the package anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo locate test test-thorough test-live lint docs bench

demo: .venv/core
	@$(BIN)/python examples/incident/demo.py $(MODEL)

# The question goes through the environment, unexpanded, so that neither make nor the shell reads it.
locate: export QUESTION := $(value Q)
locate: .venv/locate
	@$(BIN)/dalsegno locate $(if $(ADDRESSES),--addresses "$(ADDRESSES)") -- "$$QUESTION"
unexport Q

test: .venv/dev
	$(BIN)/pytest --numprocesses $(WORKERS) --dist worksteal --quiet

test-thorough: .venv/dev
	$(BIN)/pytest -m 'thorough and not live' --numprocesses $(WORKERS) --dist worksteal --quiet

test-live: .venv/dev
	$(BIN)/pytest -m live --numprocesses 2 --dist loadfile --quiet -rs

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# It fails on a broken link or anchor. tests/docs/test_reference.py checks that the reference is whole.
# It works on a copy, since zensical takes the .cache beside its configuration for its own, and may empty it.
docs: .cache/docs/ready
	@rm -rf build/docs && mkdir -p build/docs/pages
	@cp .ci/zensical.toml build/docs && cp -R *.md LICENSE docs build/docs/pages
	@cd build/docs && PATH="$(CURDIR)/.cache/docs/bin:$$PATH" zensical build
	@echo "To read it: $(PYTHON) -m http.server --bind 127.0.0.1 --directory build/docs/site"

# The generator stays out of .venv. It lays out signatures with ruff.
.cache/docs/ready: .ci/docs-constraints.txt
	@echo "Setting up .cache/docs" >&2
	@test -x .cache/docs/bin/python || $(PYTHON) -m venv .cache/docs
	@.cache/docs/bin/python -m pip install --quiet --disable-pip-version-check \
		--constraint .ci/docs-constraints.txt zensical mkdocstrings-python ruff
	@touch $@

# ONLY names sections, as in: make bench ONLY="turns store"
bench: .cache/bench/ready
	@.cache/bench/bin/python -m benchmarks $(ONLY)

# The peers stay out of .venv.
.cache/bench/ready: pyproject.toml benchmarks/constraints.txt
	@echo "Setting up .cache/bench" >&2
	@test -x .cache/bench/bin/python || $(PYTHON) -m venv .cache/bench
	@.cache/bench/bin/python -m pip install --quiet --disable-pip-version-check \
		--constraint benchmarks/constraints.txt --editable '.[locate,ui]' \
		langchain langchain-openai langgraph-checkpoint-sqlite openai-agents 'pydantic-ai-slim[dbos,openai]'
	@touch $@

.venv/core: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "dalsegno needs Python 3.11+. Try: make PYTHON=python3.11")'
	@echo "Setting up .venv"
	@test -x $(BIN)/python || $(PYTHON) -m venv .venv
	@$(INSTALL) --editable .
	@touch $@

.venv/locate: .venv/core
	@$(INSTALL) --editable '.[locate]'
	@touch $@

.venv/dev: .venv/core
	@$(INSTALL) 'pip>=25.1'
	@$(INSTALL) --editable '.[all]' --group dev
	@touch $@
