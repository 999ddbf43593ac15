PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)

TOOLS := $(CURDIR)/.tools
KUBERNETES := kubernetes-server=1.34 kubernetes-client=1.34 kubernetes-helm=4 etcd

export PATH := $(TOOLS)/bin:$(PATH)

have = command -v $(1) >/dev/null
apt = $(SUDO) apt-get update && $(SUDO) apt-get install --yes --no-install-recommends $(1)

.PHONY: install run test lint tools redis chromium iproute2 nginx promtool kubernetes

install: $(INSTALLED)

# Pass flags in ARGS: make run ARGS="--workers 4 --port 9000"
run: install
	@exec $(BIN)/prefixgate up $(ARGS)

# Many tests wait on timers, so two processes a core are faster than one.
test: tools lint
	$(BIN)/pytest --numprocesses=4 --dist=loadfile $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The programs that tests run. All but Redis are optional: without one, its tests skip.
# One at a time, since apt takes a lock.
tools:
	@$(MAKE) --jobs=1 --no-print-directory redis chromium iproute2 nginx promtool kubernetes

redis:
	@if $(call have,redis-server); then :; \
	elif $(call have,apt-get); then $(call apt,redis-server); \
	elif $(call have,brew); then brew install redis; \
	else echo "The tests need redis-server. Install it, then try again." >&2; exit 1; fi

chromium:
	@if ! $(call have,chromium) && $(call have,apt-get); then $(call apt,chromium); fi

# Only root can make the network namespaces that it is for.
iproute2:
	@if [ -z "$(SUDO)" ] && ! $(call have,ip) && $(call have,apt-get); then $(call apt,iproute2); fi

# Unpacked, since installing would start a server. Debian 12 has it in the prometheus package.
promtool:
	@if ! $(call have,promtool) && $(call have,apt-get); then set -e; \
		$(SUDO) apt-get update; \
		mkdir -p "$(TOOLS)/bin" "$(TOOLS)/deb"; cd "$(TOOLS)/deb"; \
		apt-get download promtool 2>/dev/null || apt-get download prometheus; \
		dpkg-deb --extract *.deb .; mv usr/bin/promtool ../bin; rm -r "$(TOOLS)/deb"; fi

# Likewise.
nginx:
	@if ! $(call have,nginx) && $(call have,apt-get); then set -e; \
		$(SUDO) apt-get update; \
		mkdir -p "$(TOOLS)/bin" "$(TOOLS)/deb"; cd "$(TOOLS)/deb"; apt-get download nginx; \
		dpkg-deb --extract *.deb .; mv usr/sbin/nginx ../bin; rm -r "$(TOOLS)/deb"; fi

kubernetes:
	@if [ ! -x "$(TOOLS)/bin/kube-apiserver" ] && $(call have,micromamba); then set -e; \
		micromamba create --yes --quiet --prefix "$(TOOLS)/kubernetes" \
			--override-channels --channel conda-forge $(KUBERNETES); \
		mkdir -p "$(TOOLS)/bin"; \
		for name in etcd helm kubectl kube-controller-manager kube-apiserver; do \
			ln -sf ../kubernetes/bin/$$name "$(TOOLS)/bin"; done; fi

$(INSTALLED): requirements.txt pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --requirement requirements.txt --editable ".[worker,dev]"
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 15) or sys.exit( \
		"prefixgate needs Python 3.15 or newer. Name one: make PYTHON=python3.15")'
	$(PYTHON) -m venv .venv
