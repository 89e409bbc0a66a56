"""Estimates the memory that serving takes beside the weights and the KV cache.

Measuring would take the largest step and the largest image, which is minutes for a large model on
a CPU, and `doctor` could not do it. `make bench-memory` compares these estimates with real peaks.
"""

from collections.abc import Iterable
from typing import cast

from torch import nn
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.models.interfaces import SupportsMultiModal

from backend_plugin.core.device import Device
from backend_plugin.host.lora.memory import adapter_bytes
from backend_plugin.host.media.encoder_trial import encoder_limits
from backend_plugin.runner.sampling.logit_parts import LOGIT_COPIES, LOGIT_ROWS_AT_ONCE
from backend_plugin.runner.speculation.network import LONGEST_BACKLOG

# At most this many tensors the size of the widest layer's output are alive at once.
_ACTIVATION_COPIES = 4
# An encoder's layers fuse less, and its large tensors leave gaps in the heap.
_ENCODER_COPIES = 6
# An image's pixels arrive in a message, become a tensor, and are converted for the encoder.
_PIXEL_COPIES = 3
# A drafter's logits are computed, spread over the target's vocabulary and converted to float32.
_DRAFT_LOGIT_COPIES = 3
_EXPERT_SCRATCH_BYTES = 128 * 2**20
# On a CPU, short replays keep about as much memory as this many more tokens in a step would take.
_REPLAY_TOKENS = 256
# On a CPU, this covers what is made on first use, such as recordings and kernels' scratch space.
_FIRST_USE_BYTES = 64 * 2**20


def activation_bytes(
    config: VllmConfig, model: nn.Module, drafter: nn.Module | None, device: Device
) -> int:
    on_cpu, target = device.capabilities.shares_host_memory, config.model_config
    tokens = config.scheduler_config.max_num_batched_tokens + on_cpu * _REPLAY_TOKENS
    widest = _widest([*model.modules(), *(drafter.modules() if drafter else ())], target)
    if target.use_mla:  # each head's query is as wide as the latent
        heads = target.model_arch_config.total_num_attention_heads
        widest = max(widest, heads * target.get_head_size())
    logit_copies = LOGIT_COPIES + (drafter is not None) * _DRAFT_LOGIT_COPIES
    return (
        _ACTIVATION_COPIES * tokens * widest * target.dtype.itemsize
        + logit_copies * LOGIT_ROWS_AT_ONCE * target.get_vocab_size() * 4
        + target.is_moe * _EXPERT_SCRATCH_BYTES
        + on_cpu * _FIRST_USE_BYTES
        + _draft_head_bytes(config)
        + media_bytes(config, model, device)
        + adapter_bytes(config, model, device)
    )


def _widest(layers: Iterable[nn.Module], model: ModelConfig) -> int:
    widths = [
        layer.out_features if isinstance(layer, nn.Linear) else layer.output_size
        for layer in layers
        if isinstance(layer, LinearBase | nn.Linear)
    ]
    return max(widths, default=8 * model.get_hidden_size())


def _draft_head_bytes(config: VllmConfig) -> int:
    """A draft head reads the target's hidden states, which are kept until it next drafts."""
    speculation, scheduler = config.speculative_config, config.scheduler_config
    if speculation is None or speculation.method in ("ngram", "draft_model"):
        return 0
    layers = 3 if speculation.method == "eagle3" else 1
    # A step's hidden states exist three times: for each layer, concatenated, and for each request.
    rows = scheduler.max_num_seqs * LONGEST_BACKLOG + 3 * scheduler.max_num_batched_tokens
    model = config.model_config
    return rows * layers * model.get_hidden_size() * model.dtype.itemsize


def media_bytes(config: VllmConfig, model: nn.Module, device: Device) -> int:
    """The part of `activation_bytes` that is for the largest image or video and for the caches."""
    target = config.model_config
    # As in vLLM, --skip-mm-profiling makes it the user's job to leave room for them.
    if target.multimodal_config is None or target.multimodal_config.skip_mm_profiling:
        return 0
    if (encoder := encoder_limits(config)) is None:
        return 0
    language = set(cast(SupportsMultiModal, model).get_language_model().modules())
    widest = _widest((layer for layer in model.modules() if layer not in language), target)
    # A DeepStack encoder gives each token one more embedding for each of its DeepStack indexes.
    vision = getattr(target.hf_config, "vision_config", None)
    rows_per_token = 1 + len(getattr(vision, "deepstack_visual_indexes", None) or ())
    embeddings = encoder.cached_tokens * rows_per_token * target.get_hidden_size()
    elements = _ENCODER_COPIES * encoder.most_patches * widest + embeddings
    # The engine keeps one cache of processed images for all of its ranks.
    processed = target.multimodal_config.mm_processor_cache_gb * 2**30
    processed /= config.parallel_config.local_world_size
    in_cpu_memory = int(processed) + _PIXEL_COPIES * encoder.most_pixel_bytes
    return elements * target.dtype.itemsize + device.capabilities.shares_host_memory * in_cpu_memory
