"""Lets a torch function or dispatch mode see the ops that a Python op calls.

Normally torch switches a mode off while it handles an op, so it would miss what runs inside.
"""

from typing import Any

import torch

_CPU = torch.DispatchKeySet(torch.DispatchKey.CPU)


def is_python_op(op: Any) -> bool:
    """Whether this is one of the Python functions that vLLM wraps to hide from torch.compile."""
    return getattr(op, "overloadpacket", op)._qualified_op_name.startswith("vllm::")


def call_cpu_kernel(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call the op's implementation directly, so that a mode sees only what that calls."""
    return op.redispatch(_CPU, *args, **kwargs)
