"""Runs a model's own `torch.compile` functions as they are written.

Cohere's models have some. On this device compiling gains nothing, and it stalls a request for
seconds at each new shape, or for longer if it meets a pass that is being recorded.
"""

from collections.abc import Callable
from typing import Any

import torch


def uncompiled(model: Callable[..., Any]) -> Callable[..., Any]:
    def call(**inputs: Any) -> Any:
        with torch.compiler.set_stance("force_eager"):
            return model(**inputs)

    return call
