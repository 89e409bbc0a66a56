"""Keeps a decode instance from accepting image embeddings, which the runner cannot take."""

from collections.abc import Callable

from backend_plugin.core.gates import symbol_exists
from backend_plugin.core.patch import Patch, Replacement

_TARGET = "vllm.config.vllm:VllmConfig._resolve_mm_embedding_inputs"


def _change_nothing(resolve: Callable[..., None]) -> Callable[..., None]:
    return lambda self: None


PATCH = Patch(
    name="decoder_refuses_embeddings",
    reason=(
        "vLLM turns --enable-mm-embeds on for a KV consumer, after the platform has checked the "
        "config. Our decode instance is sent the images themselves, so that it can recompute a "
        "prompt."
    ),
    remove_when="the runner takes image embeddings, or vLLM leaves the flag alone.",
    upstream="https://github.com/vllm-project/vllm/blob/v0.35.0/vllm/config/vllm.py",
    gate=symbol_exists(_TARGET),
    replacements=(Replacement(_TARGET, ("self",), _change_nothing),),
)
