PYTHON ?= python3
BIN := .venv/bin
PROTOS := $(wildcard operator/devledger/kubelet/proto/*.proto)
IMAGE_PYTHON := $(shell sed -n 's/^ARG BASE_IMAGE=.*python:\([0-9.]*\).*/\1/p' Dockerfile)
IMAGE_VENV := .venv/python-$(IMAGE_PYTHON)
# tests/conftest.py forms the groups, so that at most two clusters are up at a time.
ON_TWO_CORES := --numprocesses 2 --dist loadgroup

.DEFAULT_GOAL := help
.PHONY: help install install-image-python demo lint generate lock bench soak
.PHONY: check-programs test test-long test-unit test-image test-image-python test-upgrade

help: ## List the tasks
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-18s %s\n", $$1, $$2}' Makefile

install: .venv/.installed ## Create .venv/bin/devledger; needs only Python 3.11 or later

.venv/.installed: pyproject.toml requirements-dev.lock
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "devledger needs Python 3.11 or later: set PYTHON=")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --no-compile --no-deps -r requirements-dev.lock
	$(BIN)/pip install --quiet --disable-pip-version-check --no-deps --editable .
	@# On all cores, unlike pip. Under PYTHONDONTWRITEBYTECODE each start would otherwise compile all that it imports.
	@$(BIN)/python -m compileall -qq -j 0 .venv/lib operator || true
	@touch $@

demo: install ## Start a throwaway cluster and show devledger at work
	@$(BIN)/devledger sandbox demo

# The tests download every other program that they need.
check-programs:
	@command -v cc >/dev/null || { echo "The tests compile a stand-in for NVML, and need cc. On Debian: apt-get install gcc libc6-dev" >&2; exit 1; }
	@command -v git >/dev/null || { echo "The tests need git. On Debian: apt-get install git" >&2; exit 1; }
	@command -v chromium >/dev/null || echo "The web page's tests need chromium, and cannot run. On Debian: apt-get install chromium" >&2

test: check-programs install ## Run the tests; those on real nodes need root. ARGS go to pytest
	$(BIN)/pytest $(ON_TWO_CORES) $(ARGS)

test-long: check-programs install ## Run the cluster tests that take too long for `make test`; needs root
	$(BIN)/pytest --long -m long $(ARGS)

test-unit: check-programs install ## Run the unit tests, which need no cluster
	$(BIN)/pytest --numprocesses 2 --dist worksteal tests/unit $(ARGS)

test-image: install ## Build the image with buildah and run it in the sandbox; needs root
	$(BIN)/pytest tests/image --image $(ARGS)

test-image-python: check-programs install-image-python ## Run the unit and connection tests on the image's version of Python
	$(IMAGE_VENV)/bin/pytest $(ON_TWO_CORES) tests/unit tests/cluster/test_connection.py $(ARGS)

install-image-python: $(IMAGE_VENV)/.installed

$(IMAGE_VENV)/.installed: .venv/.installed
	$(BIN)/python -m tests.image.python $(IMAGE_PYTHON) $(IMAGE_VENV)
	$(BIN)/uv --native-tls --quiet pip install --python $(IMAGE_VENV) --compile-bytecode --no-deps -r requirements-dev.lock --editable .
	@touch $@

test-upgrade: check-programs install ## Run only the tests of an upgrade from the last release; needs root and the git history
	$(BIN)/pytest --long tests/upgrade $(ARGS)

lint: install ## Check style, types and layers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

generate: install ## Rebuild the protobuf stubs, CRDs, API reference, chart's version and kustomize base
	$(BIN)/python -m grpc_tools.protoc -I operator --python_out=operator --pyi_out=operator $(PROTOS)
	$(BIN)/python -m tools.generate

lock: install ## Resolve the dependencies again
	@# The first lock is the image's. Only the sandbox uses py-rattler, and it does not run there.
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --generate-hashes --no-emit-package py-rattler --custom-compile-command 'make lock' pyproject.toml -o requirements.lock
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --extra dev -c requirements.lock --no-annotate --custom-compile-command 'make lock' pyproject.toml -o requirements-dev.lock

bench: install ## Measure against the performance targets. NODES sets the fleet's size
	$(BIN)/python -m benchmarks $(if $(NODES),--nodes $(NODES)) $(ARGS)

soak: install ## Inject faults while pods come and go. SEED and ROUNDS vary the run
	@ls /usr/lib/*/faketime >/dev/null 2>&1 || echo "The test of a clock step needs libfaketime, and will fail. On Debian: apt-get install libfaketime" >&2
	$(BIN)/pytest tests/soak -s $(if $(SEED),--soak-seed $(SEED)) --soak-rounds $(or $(ROUNDS),1) $(ARGS)
