# `make demo` and `make test` set up their own environment, in $(VENV).

# The first Python that is new enough.
PYTHON ?= $(shell for p in python3 python3.13 python3.12 python3.11; do \
	$$p -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$p && break; done)
VENV ?= .venv
EXTRAS ?= dev
PYTEST_ARGS ?=
BIN = $(VENV)/bin
INSTALLED = $(VENV)/.installed-$(EXTRAS)

.PHONY: demo test test-isolated lint docs install

demo: $(INSTALLED)
	$(BIN)/syntaxjax demo --out demo

test: $(INSTALLED)
	$(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder $(PYTEST_ARGS)

# In a Linux network namespace of its own, so that no cloud client can reach a real service.
test-isolated: $(INSTALLED)
	unshare --map-root-user --net sh -c \
		'ip link set lo up && $(BIN)/python -m pytest --isolated tests/cloud $(PYTEST_ARGS)'

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[docs]'
	$(BIN)/mkdocs build --strict

install: $(INSTALLED)

$(BIN)/python:
	@test -n "$(PYTHON)" || { echo "Python 3.11 or later is needed. Name it: make PYTHON=..."; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(INSTALLED): pyproject.toml setup.py | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[$(EXTRAS)]'
	touch $@
