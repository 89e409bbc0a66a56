# The tests of the Ascend and Gaudi devices. Each environment starts as the vendor's image would,
# with the vendor's torch. The plugin then enters it by the commands in the device's own page.

NPU_ENV := $(VENVS)/npu-$(VLLM)
HPU_ENV := $(VENVS)/hpu-$(VLLM)
NPU_STACK := torch==$(PEER_TORCH) torch-npu==2.13.0
HPU_STACK := torch==2.11.0 torchvision==0.26.0
PRETEND_CANN := tests/npu/pretend_cann

.PHONY: test-npu env-npu stack-npu test-hpu env-hpu stack-hpu

test-npu: env-npu ## Test the Ascend device on a pretend CANN, with VLLM; also takes PYTEST_ARGS
	source $(NPU_ENV)/cann/set_env.sh; PATH="$(CURDIR)/$(NPU_ENV)/bin:$$PATH" BACKEND_PLUGIN_DEVICE=npu \
		OMP_NUM_THREADS=1 python -m pytest tests/npu --numprocesses=$(JOBS) --dist=loadfile $(PYTEST_ARGS)

test-hpu: env-hpu ## Test the Gaudi device on CPU tensors, with VLLM; also takes PYTEST_ARGS
	PATH="$(CURDIR)/$(HPU_ENV)/bin:$$PATH" python -m pytest tests/hpu --numprocesses=$(JOBS) $(PYTEST_ARGS)

env-npu: $(NPU_ENV)/.plugin $(NPU_ENV)/.cann
env-hpu: $(HPU_ENV)/.plugin
stack-npu: $(NPU_ENV)/.stack
stack-hpu: $(HPU_ENV)/.stack

$(NPU_ENV)/.stack: STACK = $(PEER_TORCH_SOURCE) $(NPU_STACK)
$(HPU_ENV)/.stack: STACK = $(HPU_STACK)
$(NPU_ENV)/.stack $(HPU_ENV)/.stack: tests/accelerators.mk | $(UV)
	@echo "Installing the vendor's torch into $(@D)"
	$(CREATE_ENV) $(@D)
	$(UV) pip install -q -p $(@D) pip $(STACK)
	@touch $@

# The installed copy is then made editable, so a change to the source is no reason to repeat this.
$(NPU_ENV)/.plugin: PAGE = docs/ascend.md
$(HPU_ENV)/.plugin: PAGE = docs/gaudi.md
$(NPU_ENV)/.plugin $(HPU_ENV)/.plugin: %/.plugin: %/.stack pyproject.toml install/excludes.txt
	$(@D)/bin/python scripts/follow_install.py $(PAGE) $(VLLM)
	$(UV) pip install -q -p $(@D) --excludes install/excludes.txt -e . vllm[audio]==$(VLLM) \
		mooncake-transfer-engine-non-cuda hypothesis peft pytest pytest-timeout pytest-xdist
	$(@D)/bin/python scripts/bytecode.py --lazy
	@touch $@

$(NPU_ENV)/.cann: $(NPU_ENV)/.stack $(PRETEND_CANN)/build.py $(PRETEND_CANN)/runtime.c
	$(NPU_ENV)/bin/python $(PRETEND_CANN)/build.py $(NPU_ENV)/cann
	@touch $@
