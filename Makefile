PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)

.PHONY: install run test lint redis

install: $(INSTALLED)

# Pass flags in ARGS: make run ARGS="--workers 4 --port 9000"
run: install
	@exec $(BIN)/prefixgate up $(ARGS)

test: redis lint
	$(BIN)/pytest $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

redis:
	@if command -v redis-server >/dev/null; then :; \
	elif command -v apt-get >/dev/null; then \
		$(SUDO) apt-get update && $(SUDO) apt-get install --yes redis-server; \
	elif command -v brew >/dev/null; then brew install redis; \
	else echo "The tests need redis-server. Install it, then try again." >&2; exit 1; fi

$(INSTALLED): requirements.txt pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --requirement requirements.txt --editable ".[worker,dev]"
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit( \
		"prefixgate needs Python 3.11 or newer. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
