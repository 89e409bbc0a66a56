"""Replaces torch's activation functions with ours, for batch invariance.

torch finishes each thread's share of the elements with scalar code, which rounds differently from
its vector code. An element's result would thus depend on where in the batch it lies.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from backend_plugin.core.device import FLOATING_DTYPES
from backend_plugin.core.ops import Activation
from backend_plugin.devices.cpu.python_ops import call_cpu_kernel, is_python_op

_SIGMOID = len(Activation)  # as in csrc/activation/kind.h
_KINDS: dict[Any, int] = {
    functional.silu: Activation.SILU,
    functional.gelu: Activation.GELU,
    torch.sigmoid: _SIGMOID,
    Tensor.sigmoid: _SIGMOID,
}


class SteadyActivations(TorchFunctionMode):
    """Wraps a model, and intercepts the activations that it calls.

    Interception slows every torch call, so it stops if the first forward pass has no activation to
    replace.
    """

    def __init__(self, model: Callable[..., Any], library: Any) -> None:
        self._model, self._activate = model, library.activate.default
        self._first_pass, self._needed = True, False

    def __call__(self, **inputs: Any) -> Any:
        if not (self._first_pass or self._needed):
            return self._model(**inputs)
        with self:
            out = self._model(**inputs)
        self._first_pass = False
        return out

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind, kwargs = _KINDS.get(func), kwargs or {}
        if isinstance(func, torch._ops.OpOverloadPacket) and is_python_op(func):
            # vLLM wraps the experts in such an op, and their routers call activations.
            with self:
                return call_cpu_kernel(func.default, args, kwargs)
        if (
            kind is None
            or len(args) != 1
            or "out" in kwargs
            or args[0].dtype not in FLOATING_DTYPES
        ):
            return func(*args, **kwargs)
        self._needed, x = True, torch.atleast_1d(args[0])
        if kwargs.get("approximate") == "tanh":
            kind = Activation.GELU_TANH
        out = x.new_empty(x.shape)
        self._activate(out, x if x.stride(-1) == 1 else x.contiguous(), int(kind))
        out = out.view(args[0].shape)
        return args[0].copy_(out) if kwargs.get("inplace") else out
