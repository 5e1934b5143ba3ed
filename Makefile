PYTHON ?= python3
BIN := .venv/bin
PROTOS := $(wildcard operator/devledger/kubelet/proto/*.proto)
IMAGE_PYTHON := $(shell sed -n 's/^ARG BASE_IMAGE=.*python:\([0-9.]*\).*/\1/p' Dockerfile)
IMAGE_VENV := .venv/python-$(IMAGE_PYTHON)

.DEFAULT_GOAL := help
.PHONY: help install demo test test-long test-unit test-image test-image-python test-upgrade lint generate lock bench soak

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

test: install ## Run the tests; real nodes need root. ARGS go to pytest
	$(BIN)/pytest --numprocesses 2 --dist loadgroup $(ARGS)

test-long: install ## Run the cluster tests that take too long for `make test`; needs root
	$(BIN)/pytest --long -m long $(ARGS)

test-unit: install ## Run the tests that need no cluster
	$(BIN)/pytest tests/unit $(ARGS)

test-image: install ## Build the image with buildah and run it in the sandbox; needs root
	$(BIN)/pytest tests/image --image $(ARGS)

test-image-python: $(IMAGE_VENV)/.installed ## Run the unit and connection tests on the image's version of Python
	$(IMAGE_VENV)/bin/pytest tests/unit tests/cluster/test_connection.py $(ARGS)

$(IMAGE_VENV)/.installed: .venv/.installed
	$(BIN)/python -m tests.image.python $(IMAGE_PYTHON) $(IMAGE_VENV)
	$(BIN)/uv --native-tls --quiet pip install --python $(IMAGE_VENV) --compile-bytecode --no-deps -r requirements-dev.lock --editable .
	@touch $@

test-upgrade: install ## Upgrade the last release under running pods, and roll it back; needs root and the git history
	$(BIN)/pytest tests/upgrade --upgrade $(ARGS)

lint: install ## Check style, types and layers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

generate: install ## Rebuild the protobuf stubs, CRDs, API reference and kustomize base
	$(BIN)/python -m grpc_tools.protoc -I operator --python_out=operator --pyi_out=operator $(PROTOS)
	$(BIN)/python -m tools.generate

lock: install ## Resolve the dependencies again
	@# The first lock is the image's. Only the sandbox uses py-rattler, and it does not run there.
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --generate-hashes --no-emit-package py-rattler --custom-compile-command 'make lock' pyproject.toml -o requirements.lock
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --extra dev -c requirements.lock --no-annotate --custom-compile-command 'make lock' pyproject.toml -o requirements-dev.lock

bench: install ## Measure against the targets in docs/performance.md. NODES sets the fleet's size
	$(BIN)/python -m benchmarks $(if $(NODES),--nodes $(NODES)) $(ARGS)

soak: install ## Inject faults while pods come and go. SEED and ROUNDS vary the run
	$(BIN)/pytest tests/soak -s $(if $(SEED),--soak-seed $(SEED)) --soak-rounds $(or $(ROUNDS),1) $(ARGS)
