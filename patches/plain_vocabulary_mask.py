"""Runs a sharded embedding's masking as it is written, without torch.compile."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING

from backend_plugin.core.gates import symbol_exists
from backend_plugin.core.patch import Patch, Replacement

if TYPE_CHECKING:
    from torch import Tensor

_TARGET = "vllm.model_executor.layers.vocab_parallel_embedding:get_masked_input_and_mask"


def _uncompiled(
    compiled: Callable[..., "tuple[Tensor, Tensor]"],
) -> Callable[..., "tuple[Tensor, Tensor]"]:
    plain = inspect.unwrap(compiled)
    # The registry sets `__wrapped__` on what we return, so that must not be `plain` itself.
    return lambda *arguments, **named: plain(*arguments, **named)


PATCH = Patch(
    name="plain_vocabulary_mask",
    reason=(
        "Under tensor parallelism vLLM compiles this helper even in eager mode. Each rank would "
        "trace it at start-up, and again in the middle of its first requests."
    ),
    remove_when="vLLM leaves this helper uncompiled in eager mode.",
    upstream=(
        "https://github.com/vllm-project/vllm/blob/v0.35.0/vllm/model_executor/layers/"
        "vocab_parallel_embedding.py"
    ),
    gate=symbol_exists(_TARGET),
    replacements=(
        Replacement(
            _TARGET,
            (
                "input_",
                "org_vocab_start_index",
                "org_vocab_end_index",
                "num_org_vocab_padding",
                "added_vocab_start_index",
                "added_vocab_end_index",
            ),
            _uncompiled,
        ),
    ),
)
