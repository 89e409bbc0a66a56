"""Runs a sharded embedding's masking as it is written, without torch.compile."""

import inspect
from collections.abc import Callable
from typing import Any

from backend_plugin.core.gates import symbol_exists
from backend_plugin.core.patch import Patch, Replacement

_TARGET = "vllm.model_executor.layers.vocab_parallel_embedding:get_masked_input_and_mask"


def _uncompiled(compiled: Callable[..., Any]) -> Callable[..., Any]:
    plain = inspect.unwrap(compiled)
    # A new function, because the registry points its replacement's `__wrapped__` at the original.
    return lambda *arguments, **named: plain(*arguments, **named)


PATCH = Patch(
    name="plain_vocabulary_mask",
    reason=(
        "Under tensor parallelism vLLM compiles this helper even in eager mode. Each rank would "
        "trace it at start-up, and again in the middle of its first requests."
    ),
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
