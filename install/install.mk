# The slim install: the stock vLLM and the plugin on a CPU build of torch, with no CUDA package.
# docs/install.md has the same steps as plain commands.

# Only make's command line overrides these. Other programs export variables of the same names.
PREFIX = $(VENVS)/slim
# What to install: this checkout or a wheel, with its extras.
PACKAGE = .[audio]
CONDA = $(firstword $(shell type -P micromamba mamba conda))
# Where uv looks for a CPU build of torch, if there is no conda.
CPU_TORCH = --torch-backend cpu

ifneq ($(words $(PREFIX)),1)
  $(error PREFIX must be a folder whose name has no space)
endif
# Some shells leave a ~ after an equals sign as it is.
override PREFIX := $(patsubst ~/%,$(HOME)/%,$(PREFIX))

# `conda create` reads no YAML, and micromamba has no need of `env`.
CREATE_CONDA_ENV = $(CONDA) $(if $(filter micromamba,$(notdir $(CONDA))),,env) create -q -y
SLIM_EXCLUDES := --excludes install/excludes.txt --excludes install/slim-excludes.txt
PLUGIN_SOURCES = pyproject.toml setup.py CMakeLists.txt $(wildcard $(filter %.whl,$(subst [, ,$(PACKAGE)))) \
	$(shell find backend_plugin patches csrc docs -name __pycache__ -prune -o -type f -print)

.PHONY: install serve test-install always-check

install: $(PREFIX)/.plugin ## Install vLLM, a CPU build of torch and the plugin into PREFIX

serve: export VLLM_HOST_IP ?= 127.0.0.1
serve: export GLOO_SOCKET_IFNAME ?= lo
serve: install ## Serve MODEL from that install on 127.0.0.1, with more flags in ARGS
	PATH="$(abspath $(PREFIX))/bin:$$PATH" vllm serve $(MODEL) $(if $(findstring --host,$(ARGS)),,--host 127.0.0.1) $(ARGS)

test-install: env install ## Check that install's size, and serve each kind of model from it
	SLIM_PREFIX="$(abspath $(PREFIX))" $(PYTEST) --dist=load tests/install $(PYTEST_ARGS)

# This file holds the flags that keep uv from replacing the torch that was found, if one was.
# An interrupted attempt is removed, so that the next one finds the folder empty.
$(PREFIX)/.torch: | $(UV)
	@if [[ -n $$(ls -A $(PREFIX) 2>/dev/null) ]]; then \
		echo "$(PREFIX) is not empty. Choose a new folder as PREFIX." >&2; exit 1; fi
	@echo "Installing a CPU build of torch into $(PREFIX)"
	@trap '[[ -e $@ ]] || rm -rf $(PREFIX)' EXIT; trap 'exit 130' INT TERM; \
	if $(if $(CONDA),$(CREATE_CONDA_ENV) -p "$(abspath $(PREFIX))" -f install/environment.yml,false) || { \
		rm -rf $(PREFIX); $(CREATE_ENV) $(PREFIX); \
		$(UV) pip install -q -p $(PREFIX) $(CPU_TORCH) 'torch==2.13.*' 'torchvision==0.28.*'; }; \
	then echo $(SLIM_EXCLUDES) > $@; \
	else echo "No CPU build of torch can be had here, so vLLM gets its stock dependencies, about 9 GB." \
		"For the slim install, $(if $(CONDA),repair $(notdir $(CONDA)),put micromamba on PATH)," \
		"remove $(PREFIX) and run this again." >&2; touch $@; fi

# If the stock dependencies cannot be had either, the network is down, and the next run starts anew.
$(PREFIX)/.plugin: $(PREFIX)/.torch $(PREFIX)/.wanted $(PLUGIN_SOURCES) $(wildcard install/*excludes.txt)
	@echo "Installing vLLM $(VLLM) and the plugin into $(PREFIX)"
	@$(UV) pip install -q -p $(PREFIX) $$(< $(PREFIX)/.torch) --reinstall-package vllm-backend-plugin \
		'$(PACKAGE)' vllm==$(VLLM) || { [[ -s $< || -e $@ ]] || rm -rf $(PREFIX); exit 1; }
	@$(PREFIX)/bin/python scripts/start_up_bytecode.py
	@touch $@

# It changes with VLLM and PACKAGE, which makes either a reason to install again.
$(PREFIX)/.wanted: $(PREFIX)/.torch always-check
	@cmp -s $@ - <<< '$(VLLM) $(PACKAGE)' || echo '$(VLLM) $(PACKAGE)' > $@
