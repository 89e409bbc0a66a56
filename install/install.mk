# The slim install: the stock vLLM and the plugin on a CPU build of torch, with no CUDA package.
# docs/install.md has the same steps as plain commands.

PREFIX ?= $(VENVS)/slim
# What to install: this checkout or a wheel, with its extras.
PACKAGE ?= .[audio]
CONDA ?= $(firstword $(shell type -P micromamba mamba conda))
# Where uv looks for a CPU build of torch, if there is no conda.
CPU_TORCH ?= --torch-backend cpu

# `conda create` reads no YAML, and micromamba has no need of `env`.
CREATE_CONDA_ENV = $(CONDA) $(if $(filter micromamba,$(notdir $(CONDA))),,env) create -q -y
SLIM_EXCLUDES := --excludes install/excludes.txt --excludes install/slim-excludes.txt
PLUGIN_SOURCES = pyproject.toml setup.py CMakeLists.txt \
	$(shell find backend_plugin patches csrc docs -name __pycache__ -prune -o -type f -print)

.PHONY: install serve test-install

install: $(PREFIX)/.plugin ## Install vLLM, a CPU build of torch and the plugin into PREFIX

serve: export VLLM_HOST_IP ?= 127.0.0.1
serve: export GLOO_SOCKET_IFNAME ?= lo
serve: install ## Serve MODEL from that install on 127.0.0.1, with more flags in ARGS
	PATH="$(abspath $(PREFIX))/bin:$$PATH" vllm serve $(MODEL) $(if $(findstring --host,$(ARGS)),,--host 127.0.0.1) $(ARGS)

test-install: env install ## Check that install's size, and serve each kind of model from it
	SLIM_PREFIX="$(abspath $(PREFIX))" $(PYTEST) --dist=load tests/install $(PYTEST_ARGS)

# This file holds the flags that keep uv from replacing the torch that was found, if one was.
$(PREFIX)/.torch: | $(UV)
	@if [[ -n $$(ls -A $(PREFIX) 2>/dev/null) ]]; then \
		echo "$(PREFIX) is not empty. Remove it, or choose another PREFIX." >&2; exit 1; fi
	@echo "Installing a CPU build of torch into $(PREFIX)"
	@if $(if $(CONDA),$(CREATE_CONDA_ENV) -p "$(abspath $(PREFIX))" -f install/environment.yml,false) || { \
		rm -rf $(PREFIX); $(CREATE_ENV) $(PREFIX); \
		$(UV) pip install -q -p $(PREFIX) $(CPU_TORCH) 'torch==2.13.*' 'torchvision==0.28.*'; }; \
	then echo $(SLIM_EXCLUDES) > $@; \
	else echo "No CPU build of torch can be had here, so vLLM gets its stock dependencies, about 9 GB." \
		"For the slim install, put micromamba on PATH, remove $(PREFIX) and run this again." >&2; touch $@; fi

$(PREFIX)/.plugin: $(PREFIX)/.torch $(PLUGIN_SOURCES) $(wildcard install/*excludes.txt) $(PREFIX)/.vllm-$(VLLM)
	@echo "Installing vLLM $(VLLM) and the plugin into $(PREFIX)"
	@$(UV) pip install -q -p $(PREFIX) $$(< $(PREFIX)/.torch) --reinstall-package vllm-backend-plugin \
		'$(PACKAGE)' vllm==$(VLLM)
	@$(PREFIX)/bin/python scripts/start_up_bytecode.py
	@touch $@

# It makes another VLLM a reason to install again.
$(PREFIX)/.vllm-$(VLLM): $(PREFIX)/.torch
	@rm -f $(PREFIX)/.vllm-* && touch $@
