"""Takes over the calls to decoder layers, so that a device can compile them.

Two things that a layer normally does get in a compiler's way. It looks up its attention metadata by
its own name, which would give every layer a separate graph. And it tells the KV connector that its
cache is written, which no graph can do. So we do the first before the call, and the second after.

vLLM also hides a layer's experts from a compiler, in a custom op that finds them by name. Here they
are called directly, so that they become part of the layer's graph.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from backend_plugin.compat.patching import rebind
from backend_plugin.host.layers.latent_cache import LatentCache

_PATCH = "compilable_decoder_layers"
_NO_LIMIT = 2**30


class _Bound:
    """A mixin for layers with a cache. It reads the metadata that `DecoderLayers` has set."""

    bound_metadata: Any = None

    def attention_metadata(self) -> Any:
        return self.bound_metadata


class _BoundAttention(_Bound):
    def forward(
        self: Attention,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        output_shape: torch.Size | None = None,
        output_dtype: torch.dtype | None = None,
    ) -> Tensor:
        query = query.reshape(-1, self.num_heads, self.head_size)
        key, value = (
            None if x is None else x.reshape(len(x), self.num_kv_heads, -1) for x in (key, value)
        )
        out = query.new_empty(len(query), self.num_heads, self.head_size_v, dtype=output_dtype)
        self.impl.forward(self, query, key, value, self.kv_cache, self.bound_metadata, out)
        return out.flatten(1) if output_shape is None else out.view(-1, output_shape[-1])


class _BoundLatents(_Bound):
    def write(self: Any, rows: Tensor) -> Any:
        self.ops.write_latent_cache(self.kv_cache, rows, self.bound_metadata)
        return self.bound_metadata


class _UnnamedExperts:
    """A mixin for vLLM's `MoERunner`, which would otherwise read its name in every call."""

    def _encode_layer_name(self) -> str:
        return ""


def _call_experts(experts: MoERunner, *arguments: Any) -> Any:
    """Takes the custom op's arguments. The last two are the layer's name and a size hint."""
    return experts._forward_impl(*arguments[:-2])


@cache
def _bound_class(original: Any) -> Any:
    mixin: type = _Bound
    if issubclass(original, MoERunner):
        mixin = _UnnamedExperts
    elif issubclass(original, LatentCache):
        mixin = _BoundLatents
    elif original.forward is Attention.forward:
        mixin = _BoundAttention
    return type(original.__name__, (mixin, original), {})


class DecoderLayers:
    def __init__(
        self, models: Sequence[nn.Module], names: Mapping[str, AttentionLayerBase]
    ) -> None:
        """`names` holds the attention and recurrent layers, by vLLM's names for them."""
        self.after_each: Callable[[], None] = lambda: None
        # Given a layer with a cache and its group's metadata, returns what that layer's ops get.
        self.prepare_metadata: Callable[[Any, Any], Any] = lambda layer, metadata: metadata
        # A step may take several passes. A layer's cache is complete only in the last.
        self.in_last_pass = False
        self._compile: Callable[[Any], Any] | None = None
        name_of = {layer: name for name, layer in names.items()}
        for layer in [layer for model in models for layer in _decoder_layers(model)]:
            caches = {name_of[part]: part for part in layer.modules() if part in name_of}
            for part in caches.values():
                rebind(_PATCH, part, __class__=_bound_class(cast(type, type(part))))
            for experts in [part for part in layer.modules() if isinstance(part, MoERunner)]:
                rebind(_PATCH, experts, __class__=_bound_class(cast(type, type(experts))))
                rebind(_PATCH, experts, _forward_entry=partial(_call_experts, experts))
            rebind(_PATCH, layer, forward=partial(self._run, layer, caches))

    def compile(self, backend: str) -> None:
        """Layers of one class share their graphs. Each new shape is compiled when it is met."""
        self._compile = cache(partial(torch.compile, backend=backend, dynamic=False))

    def _run(self, layer: nn.Module, caches: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        metadata, reports = get_forward_context().attn_metadata, {}
        for name, part in caches.items():
            part.bound_metadata = self.prepare_metadata(part, metadata[name])
            reporter = getattr(part, "impl", part)
            if (report := getattr(reporter, "on_cached", None)) is not None:
                reports[reporter], reporter.on_cached = report, None
        try:
            out = self._call(type(layer).forward, layer, *args, **kwargs)
        finally:
            for part in caches.values():
                part.bound_metadata = None  # it may hold masks, or a copy of the layer's states
            for reporter, report in reports.items():
                reporter.on_cached = report
        self.after_each()
        for report in reports.values() if self.in_last_pass else ():
            report()
        return out

    def _call(self, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._compile is None:
            return forward(*args, **kwargs)
        # torch stops compiling a function after a few shapes. The buckets already bound those.
        with torch._dynamo.config.patch(
            recompile_limit=_NO_LIMIT, accumulated_recompile_limit=_NO_LIMIT
        ):
            return self._compile(forward)(*args, **kwargs)


def _decoder_layers(module: nn.Module) -> Iterator[nn.Module]:
    """Finds the decoder layers: the members of the outermost module lists that contain a cache."""
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        if any(isinstance(part, AttentionLayerBase) for part in module.modules()):
            # Another pipeline stage's layers are empty.
            yield from (layer for layer in module.children() if any(True for _ in layer.children()))
    else:
        for child in module.children():
            yield from _decoder_layers(child)
