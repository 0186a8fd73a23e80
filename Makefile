PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

# The sandbox creates namespaces, cgroups and device nodes, which only root may do.
SUDO := $(if $(filter 0,$(shell id -u)),,$(if $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m)),$(shell command -v sudo)))
AS_ROOT := $(if $(SUDO),echo "The sandbox needs root for its namespaces and cgroups: using sudo." && $(SUDO) --preserve-env=CI --preserve-env=NO_COLOR PYTHONDONTWRITEBYTECODE=1)

.PHONY: bench bench-migration bench-packing bench-room bench-trace bench-usage bytecode demo soak test test-fast test-upgrade test-upstream test-vm node-check lint image lock protos venv docs docs-serve reference

demo: bytecode
	@$(AS_ROOT) $(BIN)/gpufrac demo

venv: $(INSTALLED)

# Root may write none into the checkout, and without it each of gpufrac's processes takes twice as long to start.
bytecode: $(INSTALLED)
	@$(BIN)/python -m compileall -q benchmarks controller dra_driver gpufrac kubelet_plugin sandbox

# Cluster tests mostly wait, so several sandboxes share even two cores well.
WORKERS ?= 3

test: bytecode
	@$(AS_ROOT) $(BIN)/pytest -n $(WORKERS) --dist loadfile --no-loadscope-reorder $(if $(SUDO),-p no:cacheprovider) $(ARGS)

test-fast: bytecode
	@$(BIN)/pytest -n $(WORKERS) -m 'not cluster and not root' $(ARGS)

test-upgrade: bytecode
	@$(AS_ROOT) $(BIN)/pytest tests/upgrade/check_upgrade.py --capture=no $(if $(SUDO),-p no:cacheprovider) $(ARGS)

test-upstream: $(INSTALLED)
	@$(BIN)/python -m tests.upstream $(ARGS)

test-vm: $(INSTALLED)
	@$(AS_ROOT) $(BIN)/python -m tests.vm $(ARGS)

node-check: $(INSTALLED)
	@$(BIN)/python -m tools.node_check $(ARGS)

soak: bytecode
	@$(AS_ROOT) $(BIN)/python -m tests.soak $(ARGS)

bench: bytecode
	@mkdir -p build
	@$(AS_ROOT) $(BIN)/python -m benchmarks.speed $(ARGS)

bench-packing: bytecode
	@mkdir -p build
	@$(AS_ROOT) $(BIN)/python -m benchmarks.packing $(ARGS)

bench-migration: bytecode
	@$(AS_ROOT) $(BIN)/python -m benchmarks.migration $(ARGS)

bench-room: bytecode
	@$(AS_ROOT) $(BIN)/python -m benchmarks.room $(ARGS)

bench-usage: bytecode
	@$(BIN)/python -m benchmarks.usage $(ARGS)

bench-trace: bytecode
	$(if $(TRACE),,$(error Name the folder with the trace's CSV files, as in make bench-trace TRACE=DIR: docs/performance.md says where to get them))
	@mkdir -p build
	@$(AS_ROOT) $(BIN)/python -m benchmarks.trace "$(TRACE)" $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Fails on a broken link.
docs: $(INSTALLED)
	$(BIN)/zensical build --strict --clean

docs-serve: $(INSTALLED)
	$(BIN)/zensical serve

reference: $(INSTALLED)
	$(BIN)/python -m tools.reference

IMAGE ?= gpufrac:$(shell sed -n 's/^version = "\(.*\)"/\1/p' pyproject.toml)
ENGINE ?= $(firstword $(shell for each in docker podman buildah; do $$each info >/dev/null 2>&1 && echo $$each; done))

image:
	$(or $(ENGINE),$(error Building the image needs a working docker, podman or buildah)) build \
		--file Containerfile --tag $(IMAGE) $(ARGS) .

LOCK := uv pip compile --quiet --universal --python-version 3.11 --generate-hashes --no-header --no-annotate

# Needs uv. Keeps the locked versions unless ARGS=--upgrade.
lock:
	$(LOCK) pyproject.toml --all-extras --group dev --output-file requirements.lock $(ARGS)
	$(LOCK) pyproject.toml --constraint requirements.lock --output-file requirements-image.lock
	echo hatchling | $(LOCK) - --constraint requirements.lock --output-file requirements-build.lock

protos: $(INSTALLED)
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m grpc_tools.protoc --proto_path=. \
		--python_out=$(or $(OUT),.) --mypy_out=quiet:$(or $(OUT),.) kubelet_plugin/rpc/*.proto

# Compiling these would double the time that an install takes.
NEVER_IMPORTED := /site-packages/(kubernetes/(aio|client/api|client/models)|mypyc?|pip|setuptools)/

$(INSTALLED): requirements.lock pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "gpufrac needs Python 3.11 or later: name one with make PYTHON=...")'
	@echo "Installing the locked dependencies into .venv"
	@$(PYTHON) -m venv .venv
	@$(BIN)/pip install --quiet --no-compile --require-hashes --requirement requirements.lock
	@$(BIN)/python -m compileall -qq -j 0 -x '$(NEVER_IMPORTED)' .venv/lib
	@$(BIN)/pip install --quiet --no-deps --no-build-isolation --editable .
	@touch $@
