# `make test-npu`: the Ascend device on the real torch-npu wheel, without CANN or a chip.
# It has an environment of its own, because that wheel breaks `import torch` wherever CANN is absent.

NPU_ENV := $(VENVS)/npu
NPU_CANN := $(CURDIR)/$(NPU_ENV)/cann
NPU_INSTALL := $(UV) pip install -q -p $(NPU_ENV)

.PHONY: test-npu env-npu packages-npu

test-npu: env-npu ## Test the Ascend device on CPU kernels; also takes PYTEST_ARGS
	ASCEND_HOME_PATH="$(NPU_CANN)" ASCEND_OPP_PATH="$(NPU_CANN)/opp" LD_LIBRARY_PATH="$(NPU_CANN)" \
		BACKEND_PLUGIN_DEVICE=npu OMP_NUM_THREADS=1 $(NPU_ENV)/bin/python -m pytest tests/npu \
		--numprocesses=$(JOBS) $(PYTEST_ARGS)

env-npu: $(NPU_ENV)/.editable $(NPU_ENV)/.cann

packages-npu: $(NPU_ENV)/.packages

$(NPU_ENV)/.packages: pyproject.toml tests/npu/npu.mk tests/npu/excluded.txt | $(UV)
	@echo "Installing torch-npu into $(NPU_ENV)"
	$(CREATE_ENV) $(NPU_ENV)
	$(NPU_INSTALL) $(PEER_TORCH_SOURCE) --excludes tests/npu/excluded.txt -r pyproject.toml \
		vllm==0.31.0 torch==$(PEER_TORCH) torch-npu==2.13.0 hypothesis peft pytest pytest-timeout pytest-xdist
	$(NPU_ENV)/bin/python scripts/bytecode.py --lazy
	@touch $@

# For the entry points. No test here loads the C++ ops, so a change to them is no reason to repeat it.
$(NPU_ENV)/.editable: $(NPU_ENV)/.packages setup.py
	$(NPU_INSTALL) --no-deps --reinstall-package vllm-backend-plugin -e .
	@touch $@

$(NPU_ENV)/.cann: $(NPU_ENV)/.packages tests/npu/placeholder_cann.py
	$(NPU_ENV)/bin/python tests/npu/placeholder_cann.py "$(NPU_CANN)"
	@touch $@
