"""Runs the npu device in this process, on a CANN with chosen abilities."""

from contextlib import contextmanager
from unittest import mock

import torch
from vllm import platforms
from vllm.plugins import load_general_plugins

from backend_plugin.compat.patching import REGISTRY
from backend_plugin.host.startup.activation import declarations_for
from tests.npu.pretend_cann.kernels import KERNELS, Kernels
from tests.support.engine import engine

# The two sides of the gate, at the strictest reading of the documentation.
_STRICT = {"fused_head_sizes": (128,), "any_decay": False}
OLD_CANN = {**_STRICT, "cann": "8.2.RC1", "absent": ("npu_scatter_pa_kv_cache",)}
NEW_CANN = {**_STRICT, "cann": "8.3.RC1"}

PLATFORM = type(platforms.current_platform)
NPU = torch.device("npu", 0)
TINY = {
    "skip_tokenizer_init": True,
    "max_model_len": 384,
    "max_num_batched_tokens": 56,
    "kv_cache_memory_bytes": 2**26,
}


def activate():
    assert (PLATFORM.device_type, PLATFORM.dist_backend) == ("npu", "hccl")
    load_general_plugins()


@contextmanager
def cann(**stack):
    """`stack` has fields of `Kernels`."""
    with (
        mock.patch.dict(vars(KERNELS), vars(Kernels(**stack))),
        mock.patch.object(torch.version, "cann", KERNELS.cann),
        mock.patch.object(torch.npu, "get_device_name", return_value=KERNELS.chip),
    ):
        yield KERNELS


@contextmanager
def ascend(**stack):
    """Yields a new device, and the kernels beneath it."""
    from vllm.model_executor.layers import rotary_embedding

    with cann(**stack) as kernels:
        device = PLATFORM.create_device()
        REGISTRY.revert()
        REGISTRY.apply(declarations_for(device))
        rotary_embedding._ROPE_DICT.clear()  # its layers hold an earlier device's ops
        with mock.patch.object(PLATFORM, "plugin_device", return_value=device):
            device.start(1)
            kernels.calls.clear()  # of the trials
            yield device, kernels


@contextmanager
def tiny_engine(model, stack=None, **settings):
    """Yields an `LLM`, and the calls of the vendor's ops since it started."""
    with (
        ascend(**stack or {}) as (_, kernels),
        engine(model, **{"dtype": "float16", **TINY, **settings}) as llm,
    ):
        kernels.calls.clear()
        yield llm, kernels.calls
