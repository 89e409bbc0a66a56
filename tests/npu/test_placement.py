"""Whole models on fake `npu` tensors, which hold no data but refuse to meet the host's."""

import ctypes
from contextlib import ExitStack, contextmanager
from dataclasses import is_dataclass, replace
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch_npu
from torch._subclasses.fake_tensor import FakeTensorMode

from backend_plugin.runner.batch import plan_step
from backend_plugin.runner.request import Request, Work
from backend_plugin.runner.sampling.settings import SamplingSettings
from tests.npu.serving import LENIENT_CANN, OLD_CANN, ascend
from tests.npu.stand_in import OPS
from tests.support.engine import engine, runner_of
from tests.support.tiny_models import tiny_model

NPU = torch.device("npu", 0)
# The ATB ops read lengths on the host.
ON_HOST = {"context_lens", "seq_len"}
MODELS = {
    "gemma3": {"head_dim": 128},
    "qwen3-next": {"head_dim": 128, "linear_key_head_dim": 128, "linear_value_head_dim": 128},
}
# Each request's cached and new tokens: prefills, decodes and a mix.
STEPS = [[(0, 30), (0, 2)], [(20, 1), (3, 1)], [(140, 12), (0, 9), (7, 1)]]


def _atb(name):
    """These have no fake kernels, and return nothing."""

    def check(*args, **kwargs):
        for key, value in [*enumerate(args), *kwargs.items()]:
            if isinstance(value, torch.Tensor):
                assert value.device.type == ("cpu" if key in ON_HOST else "npu"), (name, key)

    return check


@contextmanager
def _without_device_guard():
    """Even on a fake tensor, indexing makes its chip current. The CPU's guard does nothing."""
    library = ctypes.CDLL(Path(torch.__file__).with_name("lib") / "libc10.so")
    cpu, npu = 0, 20  # in c10::DeviceType
    guards = (ctypes.c_void_p * 21).in_dll(library, "_ZN3c104impl26device_guard_impl_registryE")
    own, guards[npu] = guards[npu], guards[cpu]
    try:
        yield
    finally:
        guards[npu] = own


@contextmanager
def on_fake_chip(runner):
    """Moves what lives on the device: the weights, the buffers and the cache."""

    def moved(value):
        if type(value) is tuple:
            return tuple(map(moved, value))
        if is_dataclass(value) and type(value).__module__.startswith("backend_plugin"):
            return replace(value, **{name: moved(x) for name, x in vars(value).items()})
        if isinstance(value, torch.Tensor):
            return torch.empty(value.shape, dtype=value.dtype, device=NPU)
        return value

    with ExitStack() as undo:
        undo.enter_context(_without_device_guard())
        undo.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        for name in OPS:
            if name.startswith("_"):
                undo.enter_context(mock.patch.object(torch_npu, name, _atb(name)))
        for module in runner.model.modules():
            helpers = [getattr(module, name, None) for name in ("quant_method", "impl")]
            owners = map(vars, filter(None, [module, *helpers]))
            for held in (module._parameters, module._buffers, *owners):
                held.update({name: moved(x) for name, x in held.items()})
        # Which tokens an expert gets depends on data, and fake tensors have none.
        runner.device.ops.mix_experts = lambda x, _, chosen, weights: x * chosen[:, :1]
        runner.device.torch_device = runner.device.ops.device = NPU
        yield


def forward(runner, requests):
    batch = []
    for index, (cached, new) in enumerate(requests):
        blocks = [[2 * index + 1, 2 * index + 2]] * runner.cache.group_count
        length = cached + new
        prompt = min(length, cached) if new == 1 else length
        batch.append(
            Work(Request("r", [3] * length, prompt, SamplingSettings(), blocks, cached), new)
        )
    hidden, _ = runner.run_model(batch, plan_step(batch, runner._groups))
    return runner.compute_logits(hidden)


@pytest.mark.parametrize("stack", [OLD_CANN, LENIENT_CANN], ids=["8.2", "9.0"])
@pytest.mark.parametrize("name", MODELS)
def test_no_host_tensor_meets_the_chips(name, stack):
    model = tiny_model(name, **MODELS[name])
    with (
        ascend(**stack),
        engine(model, dtype="bfloat16", skip_tokenizer_init=True, max_num_seqs=4) as llm,
        torch.no_grad(),
        on_fake_chip(runner := runner_of(llm)),
    ):
        for requests in STEPS:
            assert forward(runner, requests).device == NPU

        # The check has teeth: a plan that stays on the host is caught.
        runner.device.ops.device = torch.device("cpu")
        with pytest.raises((RuntimeError, AssertionError), match=r"[Dd]evice|_npu_"):
            forward(runner, STEPS[-1])
