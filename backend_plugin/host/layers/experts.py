"""Mixture-of-experts layers. vLLM keeps the router's projection and any shared expert."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)

from backend_plugin.core.errors import UnsupportedError
from backend_plugin.core.ops import ExpertActivation, Experts, QuantizedExperts
from backend_plugin.core.quantized import QuantizedWeight
from backend_plugin.host.layers.activation_order import mix_reordered_experts
from backend_plugin.host.layers.base import OnDevice, substitute
from backend_plugin.host.layers.linear import release
from backend_plugin.host.layers.routing import route
from backend_plugin.host.quantization.experts import (
    CheckpointExperts,
    create_checkpoint_experts,
    expert_share,
)
from backend_plugin.host.quantization.on_load import bits_on_load

_ACTIVATIONS = {
    "silu": ExpertActivation.SILU,
    "gelu": ExpertActivation.GELU,
    "gelu_tanh": ExpertActivation.GELU_TANH,
    "swiglustep": ExpertActivation.CLAMPED_SILU,
    "swigluoai": ExpertActivation.GPT_OSS,
    "relu2_no_mul": ExpertActivation.RELU_SQUARED,
}


class PluginExpertsMethod(OnDevice, UnquantizedFusedMoEMethod):
    @property
    def is_monolithic(self) -> bool:
        """Our method also does the routing, because vLLM's routers are CUDA kernels."""
        return True

    def create_weights(self, layer: RoutedExperts, *args: Any, **kwargs: Any) -> None:
        # This is checked while the model is built, which is as far as `doctor` goes.
        if settings := settings_beyond_our_op(layer):
            raise UnsupportedError(
                f"experts with {' and '.join(settings)}",
                "`backend-plugin docs models` lists the models that run.",
            )
        self._experts: Any = None
        self._share = expert_share(layer) if layer.moe_config.use_ep else None
        self.checkpoint = create_checkpoint_experts(layer)
        if self._share is not None and self.checkpoint and self.checkpoint.up.format.reorders:
            raise UnsupportedError(
                "--enable-expert-parallel with experts in activation order", "Leave the flag out."
            )
        if self.checkpoint is None:
            super().create_weights(layer, *args, **kwargs)

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        if self._experts is not None:
            return  # The layer was packed as soon as its tensors had arrived.
        if self.checkpoint is not None:
            unpacked = self.checkpoint.unpacked(_ACTIVATIONS[layer.activation.value])
            self._experts = self.ops.prepare_quantized_experts(unpacked)
            for parameter in self.checkpoint.parameters():
                release(parameter)
            return
        experts = Experts(
            layer.w13_weight.data,
            layer.w2_weight.data,
            layer.w13_bias.data if self.moe.has_bias else None,
            layer.w2_bias.data if self.moe.has_bias else None,
            _ACTIVATIONS[layer.activation.value],
        )
        if bits := bits_on_load(layer):
            self._experts = self.ops.prepare_integer_experts(experts, bits)
        else:
            self._experts = self.ops.prepare_experts(experts)
        release(layer.w13_weight)
        release(layer.w2_weight)

    def use_quantized(
        self, layer: RoutedExperts, up: Iterable[QuantizedWeight], down: Iterable[QuantizedWeight]
    ) -> None:
        """For a loader that reads the experts itself, and not into the layer's parameters."""
        count, activation = self.moe.num_local_experts, _ACTIVATIONS[layer.activation.value]
        experts = QuantizedExperts(count, up, down, None, None, activation)
        self._experts = self.ops.prepare_quantized_experts(experts)

    def apply_monolithic(
        self,
        layer: RoutedExperts,
        x: Tensor,
        router_logits: Tensor,
        input_ids: Tensor | None = None,
    ) -> Tensor:
        x, chosen, weights = route(self.ops, layer, x, router_logits)
        if self._share is not None:
            total = layer.global_num_experts
            return self.ops.mix_expert_share(x, self._experts, chosen, weights, self._share, total)
        if self.checkpoint is not None and (orders := self.checkpoint.up.orders) is not None:
            return mix_reordered_experts(self.ops, x, self._experts, orders, chosen, weights)
        return self.ops.mix_experts(x, self._experts, chosen, weights)


def checkpoint_experts_of(layer: nn.Module) -> CheckpointExperts | None:
    """None unless the layer has experts that its checkpoint has quantized."""
    method = layer.quant_method if isinstance(layer, RoutedExperts) else None
    return method.checkpoint if isinstance(method, PluginExpertsMethod) else None


def settings_beyond_our_op(layer: RoutedExperts) -> list[str]:
    """Each is read as a plain attribute, so that a rename in vLLM cannot switch its check off."""
    in_use = {
        layer.activation.value: layer.activation.value not in _ACTIVATIONS,
        f"scoring_func {layer.scoring_func}": layer.scoring_func not in ("softmax", "sigmoid"),
        "apply_router_weight_on_input and several experts for a token": (
            layer.top_k > 1 and layer.apply_router_weight_on_input
        ),
        "hash routing": layer.moe_config.has_hash_routing,
        "swiglu_alpha": layer.swiglu_alpha is not None,
        "swiglu_beta": layer.swiglu_beta is not None,
        "swiglu_limit": layer.swiglu_limit is not None,
    }
    return [name for name, is_used in in_use.items() if is_used]


def register_experts() -> None:
    substitute(UnquantizedFusedMoEMethod, PluginExpertsMethod)
