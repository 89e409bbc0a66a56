"""Lets a torch mode see inside an op. torch would switch the mode off until the op returns."""

from typing import Any

import torch

_CPU = torch.DispatchKeySet(torch.DispatchKey.CPU)


def is_python_op(op: Any) -> bool:
    """vLLM wraps some Python functions in ops, to hide them from the compiler."""
    return getattr(op, "overloadpacket", op)._qualified_op_name.startswith("vllm::")


def call_cpu_kernel(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """No mode sees this call itself."""
    return op.redispatch(_CPU, *args, **kwargs)
