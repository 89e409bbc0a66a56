# `make help` lists the targets, and docs/lanes.md explains them.

SHELL := bash
.SHELLFLAGS := -euo pipefail -c
.DEFAULT_GOAL := help
.DELETE_ON_ERROR:
.NOTPARALLEL:
MAKEFLAGS += --no-builtin-rules --no-print-directory

PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
# Test processes. Each may hold several GiB.
JOBS ?= 2
UPSTREAM ?= https://github.com/vllm-project/vllm.git

LANES := $(PYTHON) -m scripts.lanes
ifneq ($(shell $(PYTHON) -c 'import sys; print(sys.version_info >= (3, 11))'),True)
  $(error $(PYTHON) is not Python 3.11 or newer. Name one with PYTHON=...)
endif
RELEASES := $(shell $(LANES) releases)
OLDEST := $(firstword $(RELEASES))
NEWEST := $(lastword $(RELEASES))
VLLM ?= $(NEWEST)
override VLLM := $(if $(filter oldest,$(VLLM)),$(OLDEST),$(VLLM))

VENVS := .venvs
ENV := $(VENVS)/$(VLLM)$(if $(WHEEL),-wheel)
BIN := $(CURDIR)/$(ENV)/bin
UV := $(VENVS)/uv/bin/uv
CREATE_ENV = $(UV) venv -q --clear -p "$$($(PYTHON) -c 'import sys; print(sys.executable)')"
INSTALL := $(UV) pip install -q -p $(ENV)

# Without bytecode, vLLM takes a minute to start.
unexport PYTHONDONTWRITEBYTECODE
# Environments share packages through hard links to uv's cache, and links cannot leave a disk.
ifneq ($(shell stat -L -c %d . "$$HOME" | uniq | wc -l),1)
  export UV_CACHE_DIR ?= $(CURDIR)/$(VENVS)/cache
endif

.PHONY: help test test-quick test-models lanes lint format wheel drift env \
	newest-env packages lint-tools system-tools matrix fetch drift-main propose-pin clean missing-extension

help:
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' $(MAKEFILE_LIST) | expand -t 18

# Using the plugin

include install/install.mk

drift: env ## Report what CANDIDATE, a vLLM wheel or source folder, would break
	$(ENV)/bin/backend-plugin drift $(or $(CANDIDATE),$(error Set CANDIDATE to a wheel or a folder)) $(ARGS)

# setuptools would pack whatever an earlier build left in its staging folder.
wheel: $(UV) ## Build the wheel and the sdist into dist/
	rm -rf dist build/lib.* *.egg-info
	$(UV) build -q -p $(VENVS)/uv --sdist --wheel

clean: ## Remove the environments and everything built
	rm -rf $(VENVS) build dist *.egg-info $(EXTENSION)

# Tests

# The oldest lane transfers caches to a server on the newest. Without that environment the test is
# skipped, so where no test may be skipped, the environment is created.
NEWEST_PROGRAMS := $(VENVS)/$(NEWEST)$(if $(WHEEL),-wheel)/bin/vllm $(VENVS)/$(NEWEST)/bin/vllm
NEWEST_VLLM := $(abspath $(firstword $(wildcard $(NEWEST_PROGRAMS))))
ifeq ($(VLLM),$(OLDEST))
  ifeq ($(REQUIRE_ALL_TOOLS)$(NEWEST_VLLM),1)
    NEWEST_VLLM := $(abspath $(firstword $(NEWEST_PROGRAMS)))
    test: newest-env
  endif
endif
PYTEST = PATH="$(BIN):$$PATH" NEWEST_VLLM="$(NEWEST_VLLM)" python -m pytest -p scripts.pytest_lane --lane=$(VLLM) \
	$(if $(QUICK),--lane-quick) --numprocesses=$(JOBS) --dist=loadfile
# A wheel is tested from a copy of everything but the package's source, which cannot shadow it.
SUITE := $(filter-out backend_plugin patches build dist %.egg-info,$(wildcard *)) .ci .github

test: env ## Test on VLLM, by default the newest release; also takes PYTEST_ARGS, WHEEL and QUICK
ifdef WHEEL
	rm -rf $(ENV)/suite && mkdir $(ENV)/suite && cp -a $(SUITE) $(ENV)/suite
	cd $(ENV)/suite && $(PYTEST) --lane-wheel $(PYTEST_ARGS)
else
	$(PYTEST) $(PYTEST_ARGS)
endif

test-quick: env ## Run the tests that need no server and no download; also takes PYTEST_ARGS
	$(PYTEST) -p scripts.pytest_quick $(PYTEST_ARGS)

test-models: env ## Compare every architecture in tests/models with transformers; also takes PYTEST_ARGS
	$(PYTEST) --dist=load tests/models $(PYTEST_ARGS)

# Newest first, because the others reuse its bytecode.
lanes: $(if $(WHEEL),,wheel) ## Test one wheel on every release
	@failed=; for release in $(NEWEST) $(filter-out $(NEWEST),$(RELEASES)); do \
		$(MAKE) test VLLM=$$release WHEEL="$(or $(WHEEL),$$(echo dist/*.whl))" \
			|| failed+=" $$release"; \
	done; \
	if [[ $$failed ]]; then echo "Failed lanes:$$failed" >&2; exit 1; fi

system-tools: SUDO = $(if $(filter 0,$(shell id -u)),,sudo -n)
system-tools: PACKAGES = ccache espeak-ng qemu-user g++-aarch64-linux-gnu iproute2 libibverbs1 libnuma1 libcurl4
system-tools: ## Install the emulators, the cross compiler, ccache, espeak-ng and Mooncake's libraries with apt
	@dpkg -s $(PACKAGES) >/dev/null 2>&1 || { \
		$(SUDO) apt-get update -qq; \
		$(SUDO) env DEBIAN_FRONTEND=noninteractive \
			apt-get install -y -qq --no-install-recommends $(PACKAGES) >/dev/null; }

# Style

TYPED := $(wildcard backend_plugin patches benchmarks deploy scripts examples setup.py)
CXX_FILES = $(shell find $(wildcard csrc benchmarks examples tests) -name '*.h' -o -name '*.cpp')
ACTIONLINT := $(or $(shell type -P actionlint),$(VENVS)/actionlint/bin/actionlint)

lint: env lint-tools lint-deploy ## Run ruff, mypy, import-linter, clang-format and actionlint
	@status=0; check() { echo "== $${1##*/}"; "$$@" || status=1; }; \
	check $(ENV)/bin/ruff check .; \
	check $(ENV)/bin/ruff format --check .; \
	check $(ENV)/bin/mypy $(foreach path,$(TYPED),$(if $(shell find $(path) -name '*.py'),$(path))); \
	check $(ENV)/bin/lint-imports; \
	check $(ENV)/bin/clang-format --dry-run --Werror $(CXX_FILES); \
	check $(ACTIONLINT) .github/workflows/*.yml; \
	exit $$status

format: $(ENV)/.linters ## Format Python and C++
	$(ENV)/bin/ruff check --fix-only .
	$(ENV)/bin/ruff format .
	@$(ENV)/bin/clang-format -i $(CXX_FILES)

lint-tools: $(ENV)/.linters $(ACTIONLINT)

$(ENV)/.linters: $(ENV)/.packages
	$(INSTALL) --group lint
	@touch $@

$(VENVS)/actionlint/bin/actionlint:
	@hash micromamba 2>/dev/null || { echo "Put actionlint or micromamba on PATH." >&2; exit 1; }
	micromamba create -q -y -p "$(CURDIR)/$(VENVS)/actionlint" --override-channels -c conda-forge \
		'actionlint=1.7.*'

include benchmarks/benchmarks.mk
include deploy/deploy.mk
include tests/accelerators.mk

# vLLM's main: VLLM=main is its tip, and VLLM=verified the commit in .github/lanes.json

SOURCE := $(VENVS)/source-$(VLLM)
FROM_SOURCE := $(filter main verified,$(VLLM))

matrix: ## Print a pull request's lanes as JSON
	@$(LANES) matrix

# vLLM derives its version from the tags and the history, but old file contents are not needed.
# An earlier build's files go, or the new one would install modules that vLLM has since deleted.
fetch: ## Update the source of VLLM=main or VLLM=verified, and print its commit
	@$(if $(FROM_SOURCE),,$(error Set VLLM to main or verified))
	@commit=$(if $(filter verified,$(VLLM)),$$($(LANES) verified),origin/main); \
	if [[ -d $(SOURCE) ]]; then git -C $(SOURCE) fetch -q --tags origin; \
	else git clone -q --filter=blob:none $(UPSTREAM) $(SOURCE); fi; \
	git -C $(SOURCE) checkout -q --detach "$$commit"
	@git -C $(SOURCE) clean -qfdX
	@git -C $(SOURCE) rev-parse HEAD | tee $(SOURCE).commit

$(SOURCE).commit: $(if $(filter verified,$(VLLM)),.github/lanes.json)
	@$(MAKE) fetch VLLM=$(VLLM)

# The report runs on the newest release, so it works even when main cannot be installed.
drift-main: ## Report what the fetched main would break
	@$(MAKE) -s $(VENVS)/source-main.commit VLLM=main
	@$(MAKE) drift VLLM=$(NEWEST) CANDIDATE=$(VENVS)/source-main

propose-pin: ## Open or update a pull request that pins COMMIT as the verified main
	@PYTHON="$(PYTHON)" bash .ci/propose-pin "$(COMMIT)"

# Environments

EXTENSION := backend_plugin/devices/cpu/_ops.so

env: $(ENV)/.packages $(if $(WHEEL),,$(ENV)/.editable) ## Create the environment of VLLM, with the plugin
ifdef WHEEL
	$(INSTALL) --no-deps --reinstall-package vllm-backend-plugin $(WHEEL)
endif

packages: $(ENV)/.packages

newest-env:
	@$(MAKE) env VLLM=$(NEWEST)

$(UV):
	$(PYTHON) -m venv $(VENVS)/uv
	$(VENVS)/uv/bin/pip install -q --disable-pip-version-check 'uv>=0.9'

$(ENV)/pyvenv.cfg: | $(UV)
	$(CREATE_ENV) $(ENV)

# A source lane gets the stock wheel's dependencies, but none of vLLM's native code: the plugin
# calls none, and it takes hours to build. The optional Rust parts are skipped once cargo fails.
# Only the default lane compiles all its bytecode. The others import a small part of theirs.
$(ENV)/.packages: pyproject.toml $(if $(FROM_SOURCE),$(SOURCE).commit) | $(ENV)/pyvenv.cfg
	@echo "Installing vLLM $(VLLM) into $(ENV)"
ifeq ($(FROM_SOURCE),)
	$(INSTALL) -r pyproject.toml --extra audio --extra mooncake --group test vllm==$(VLLM)
else
	VLLM_TARGET_DEVICE=empty CARGO_NET_OFFLINE=true RUSTUP_AUTO_INSTALL=0 \
		$(INSTALL) -r pyproject.toml --extra audio --extra mooncake --group test -r $(SOURCE)/requirements/cuda.txt \
		--reinstall-package vllm ./$(SOURCE)
endif
	$(ENV)/bin/python scripts/bytecode.py $(if $(filter $(NEWEST),$(VLLM)),,--lazy)
	@touch $@

# The folders of csrc/ are prerequisites too, so that deleting a file counts as a change.
$(ENV)/.editable: $(ENV)/.packages setup.py CMakeLists.txt $(shell find csrc 2>/dev/null) \
		$(if $(wildcard $(EXTENSION)),,missing-extension)
	@echo "Building the C++ ops"
	$(INSTALL) --no-deps --reinstall-package vllm-backend-plugin -e .
	@touch $@
