"""Checks a request's prompt embeddings before the request reaches the scheduler."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from backend_plugin.compat.probes import has_symbol
from backend_plugin.core.gates import symbol_exists
from backend_plugin.core.patch import Patch, Replacement

if TYPE_CHECKING:
    from vllm.renderers.base import BaseRenderer
    from vllm.v1.engine import EngineCoreRequest
    from vllm.v1.engine.input_processor import InputProcessor

_TARGET = "vllm.v1.engine.input_processor:InputProcessor.process_inputs"


def _check_embeddings(
    process: Callable[..., "EngineCoreRequest"],
) -> Callable[..., "EngineCoreRequest"]:
    def process_with_checks(
        self: "InputProcessor", *arguments: Any, **keywords: Any
    ) -> "EngineCoreRequest":
        request = process(self, *arguments, **keywords)
        if self.model_config.enable_prompt_embeds or request.prompt_embeds is not None:
            from backend_plugin.host.media.embedding_checks import settle_embeddings

            try:
                settle_embeddings(request, self.model_config)
            except Exception:
                _resend(self.renderer, [item.mm_hash for item in request.mm_features or ()])
                raise
        return request

    return process_with_checks


def _resend(renderer: "BaseRenderer", hashes: list[str]) -> None:
    """The engine will never get these images, so the next request must bring their pixels."""
    if has_symbol("vllm.renderers.base:BaseRenderer.queue_mm_cache_invalidations"):
        renderer.queue_mm_cache_invalidations(hashes)
    elif (sent := renderer.mm_processor_cache) is not None:
        for digest in hashes:
            sent.invalidate(digest)


PATCH = Patch(
    name="checked_prompt_embeddings",
    reason=(
        "vLLM checks the width and dtype of embeddings only in its HTTP routes, and their values "
        "nowhere, so one request could stop the engine. The platform's hook for requests is not "
        "told which model is served."
    ),
    remove_when="vLLM checks every request's embeddings, and hashes which positions they fill.",
    upstream="https://github.com/vllm-project/vllm/blob/v0.35.0/vllm/v1/engine/input_processor.py",
    gate=symbol_exists(_TARGET),
    replacements=(Replacement(_TARGET, ("self", "*"), _check_embeddings),),
)
