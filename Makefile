PYTHON ?= python3
BIN := .venv/bin
# Arguments for the benchmark, as in: make bench ARGS="sort --runs 1"
ARGS ?=

.PHONY: demo test test-slow lint services bench lock

demo: .venv/base.installed
	$(BIN)/mr run examples/wordcount.py examples/data/books -o out --overwrite
	$(BIN)/mr results out

# More processes than a small machine has cores, since the fault tests mostly wait.
test: .venv/dev.installed
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -n 4 --dist worksteal -ra -m "not slow and not cluster"

test-slow: .venv/dev.installed
	$(BIN)/pytest -n 4 --dist worksteal -ra -m slow

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The real services that some tests need, on Debian or Ubuntu. Needs root.
services:
	apt-get update -qq
	DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
		ceph-mon ceph-osd radosgw iproute2 openssl procps postgresql
	command -v npm || DEBIAN_FRONTEND=noninteractive apt-get install -y -qq nodejs npm
	npm ci --silent --prefix tests/realm

bench: .venv/bench.installed
	$(BIN)/python -m compileall -q src
	$(BIN)/python -m benchmarks $(ARGS)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.scheduling)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.server)

# Needs uv. Pins every package that the targets above install.
lock:
	uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
		--all-extras pyproject.toml -o requirements.lock

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/base.installed: pyproject.toml requirements.lock | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check -c requirements.lock -e .
	touch $@

.venv/%.installed: pyproject.toml requirements.lock | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check -c requirements.lock -e '.[$*]'
	touch $@
