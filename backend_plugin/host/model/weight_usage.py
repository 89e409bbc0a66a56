"""How much of a model's weights one decoded token reads, for `doctor`'s estimate of speed."""

from collections.abc import Iterable
from typing import NamedTuple, cast

from torch import nn
from vllm.config import ModelConfig
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.models.interfaces import SupportsMultiModal, supports_multimodal

from backend_plugin.host.layers.linear import output_heads

# The bits of a weight, on average, below which a model is timed with the kernel for that width.
_KERNEL_BITS = ((6.5, 4), (12.0, 8))


class TokenReads(NamedTuple):
    size: int  # in bytes
    bits: int | None  # 4 or 8 if the weights are quantized


class WeightUsage(NamedTuple):
    unread_bytes: int  # embedding tables, and the encoders of images and audio
    matrix_weights: int  # how many there are in all the other matrices
    idle_weights: int  # those of them that are in experts which a token passes over

    def reads(self, loaded_bytes: int) -> TokenReads:
        """The matrices are taken to be of one width, whatever their format."""
        bytes_each = max(0, loaded_bytes - self.unread_bytes) / max(1, self.matrix_weights)
        bits = next((bits for most, bits in _KERNEL_BITS if 8 * bytes_each < most), None)
        return TokenReads(int(bytes_each * (self.matrix_weights - self.idle_weights)), bits)


def weight_usage(model: nn.Module, config: ModelConfig) -> WeightUsage:
    has_towers = supports_multimodal(model) and not config.is_encoder_decoder
    text = cast(SupportsMultiModal, model).get_language_model() if has_towers else model
    heads = {id(head.weight): head.weight for head in output_heads(model)}
    tables = [x.weight for x in text.modules() if isinstance(x, VocabParallelEmbedding)]
    read = {id(x) for x in text.parameters()} - {id(x) for x in tables} | heads.keys()
    unread = sum(x.nbytes for x in model.parameters() if id(x) not in read)
    linear = (x.input_size * x.output_size for x in text.modules() if isinstance(x, LinearBase))
    experts = sum(_expert_weights(text.modules()))
    idle_share = 1 - (config.get_num_experts_per_tok() or 1) / max(1, config.get_num_experts())
    matrices = sum(linear) + experts + sum(head.numel() for head in heads.values())
    return WeightUsage(unread, matrices, int(experts * idle_share))


def _expert_weights(layers: Iterable[nn.Module]) -> Iterable[int]:
    for layer in layers:
        if isinstance(layer, RoutedExperts):
            moe = layer.moe_config
            matrices = 3 if moe.is_act_and_mul else 2
            yield moe.num_experts * matrices * moe.hidden_dim * moe.intermediate_size_per_partition
