"""The model's layers that keep a cache, and the tensors that each of them needs."""

from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention, ChunkedLocalAttention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.v1.attention.backend import AttentionMetadataBuilder
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheSpec, MambaSpec, MLAAttentionSpec

from backend_plugin.core.errors import UnsupportedError
from backend_plugin.host.attention import DECODER, ENCODER_ONLY, PluginAttentionBackend
from backend_plugin.host.cache.parts import DeclaresCacheParts, Part
from backend_plugin.host.cache.state_kinds import state_kind
from backend_plugin.host.current import current_device

DRAFT_PREFIX = "draft_model"  # keeps the names of a drafter's layers apart from the target's


def attending_layers(config: VllmConfig) -> dict[str, AttentionLayerBase]:
    """Every attention and recurrent layer that has been built so far, by name."""
    layers = config.compilation_config.static_forward_context
    return {name: layer for name, layer in layers.items() if isinstance(layer, AttentionLayerBase)}


def cache_layers(config: VllmConfig) -> dict[str, AttentionLayerBase]:
    """The same without the layers of a text encoder, which have no cache."""
    layers = attending_layers(config).items()
    return {name: layer for name, layer in layers if attention_kind(layer) != ENCODER_ONLY}


def attention_kind(layer: AttentionLayerBase) -> str:
    return layer.attn_type if isinstance(layer, Attention) else DECODER


def cache_owner(layer: Attention) -> str:
    """The name of the earlier layer whose cache `layer` reads, since it has none of its own."""
    return layer.kv_sharing_target_layer_name


def attention_chunk_size(layer: AttentionLayerBase) -> int:
    """0 unless the layer attends only within chunks of a fixed size."""
    return layer.attention_chunk_size if isinstance(layer, ChunkedLocalAttention) else 0


def is_recurrent(spec: KVCacheSpec) -> bool:
    return isinstance(spec, MambaSpec)


def cache_parts(layer: AttentionLayerBase, spec: KVCacheSpec) -> tuple[Part, ...]:
    """The parts that a layer declares or, for plain attention, those that its spec implies."""
    if isinstance(layer, DeclaresCacheParts):
        return layer.cache_parts(spec)
    if isinstance(spec, MLAAttentionSpec) and current_device().capabilities.separate_rotary_keys:
        sizes = {"latents": spec.head_size - layer.rotary_size, "rotary keys": layer.rotary_size}
        return tuple(Part(name, (spec.block_size, 1, n), spec.dtype) for name, n in sizes.items())
    return _attention_parts(spec)


def bind_cache(layer: AttentionLayerBase, tensors: tuple[Tensor, ...]) -> None:
    """Set `layer.kv_cache`, given a tensor for each of its parts.

    A layer that declares its parts always gets the tuple. Any other gets what the attention ops
    take: one tensor, or a pair on a device with `separate_keys_and_values`.
    """
    as_tuple = isinstance(layer, DeclaresCacheParts) or len(tensors) > 1
    layer.kv_cache = tensors if as_tuple else tensors[0]


def cache_in_blocks(layer: AttentionLayerBase, spec: KVCacheSpec) -> Tensor | tuple[Tensor, ...]:
    """An attention layer's cache as `Ops.cache_tiles` takes it, even if the device's is flat."""
    cache = layer.kv_cache
    if not current_device().capabilities.flat_cache:
        return cache
    tensors = cache if isinstance(cache, tuple) else (cache,)
    return tuple(map(Part.in_blocks, cache_parts(layer, spec), tensors))


def _attention_parts(spec: AttentionSpec) -> tuple[Part, ...]:
    row, heads = spec.state_content_size_bytes // spec.dtype.itemsize, spec.num_kv_heads
    capabilities = current_device().capabilities
    flat = capabilities.flat_cache
    # A latent cache's row is no wider than its key, and so has no values to keep apart.
    if capabilities.separate_keys_and_values and row > spec.head_size:
        return (
            Part("keys", (spec.block_size, heads, spec.head_size), spec.dtype, flat),
            Part("values", (spec.block_size, heads, row - spec.head_size), spec.dtype, flat),
        )
    if flat:
        return (Part("rows", (spec.block_size, heads, row), spec.dtype, flat),)
    return (Part("rows", (heads, spec.block_size, row), spec.dtype),)


def refuse_foreign_layers(config: VllmConfig) -> None:
    """Stop at a layer that would look for CUDA kernels when it first ran, or ignore its mask."""
    for layer in attending_layers(config).values():
        if subject := _foreign_trait(layer):
            raise UnsupportedError(
                subject, "`backend-plugin docs models` lists the models that run."
            )


def _foreign_trait(layer: AttentionLayerBase) -> str | None:
    layers = f"{type(layer).__name__} layers"
    if isinstance(layer, MambaBase):
        # Only our own recurrent layers have a `kind`.
        return None if getattr(layer, "kind", None) is state_kind(layer.mamba_type) else layers
    backend = layer.get_attn_backend()
    if not issubclass(backend, PluginAttentionBackend):
        return f"{layers} that insist on vLLM's {backend.__name__}"
    has_known_mask = attention_chunk_size(layer) or attention_kind(layer) != DECODER
    if backend.get_builder_cls() is not AttentionMetadataBuilder and not has_known_mask:
        return f"{layers}, whose attention is not plainly causal"
    return None
