"""Chooses each token's experts.

vLLM's routers are CUDA kernels, so we read their settings from the layer and route on the device.
"""

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.router.zero_expert_router import ZeroExpertRouter

from backend_plugin.core.errors import UnsupportedError
from backend_plugin.core.ops import Ops, Routing


def route(
    ops: Ops, layer: RoutedExperts, x: Tensor, router_logits: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the experts' input, the chosen experts and their weights, for `Ops.mix_experts`."""
    if layer.custom_routing_function is None:
        chosen, weights = ops.choose_experts(router_logits, _routing_of(layer))
    else:
        weights, chosen = layer.custom_routing_function(
            hidden_states=x,
            gating_output=router_logits,
            topk=layer.top_k,
            renormalize=layer.renormalize,
        )
    weights, chosen = weights.float(), chosen.long()
    # With a routing function of its own, the Transformers backend passes no real logits.
    if layer.custom_routing_function is None and router_logits.shape[1] > layer.global_num_experts:
        weights, chosen = _take_out_zero_experts(layer, x, weights, chosen)
    if layer.apply_router_weight_on_input:  # `settings_beyond_our_op` ensures one expert a token
        x, weights = (x * weights).to(x.dtype), torch.ones_like(weights)
    return x, chosen, weights


def _routing_of(layer: RoutedExperts) -> Routing:
    bias, is_grouped = layer.e_score_correction_bias, layer.use_grouped_topk
    return Routing(
        choices=layer.top_k,
        softmax=layer.scoring_func == "softmax",
        bias=None if bias is None else bias.float(),
        groups=layer.num_expert_group if is_grouped else 1,
        kept_groups=min(layer.topk_group, layer.num_expert_group) if is_grouped else 1,
        renormalize=bool(layer.renormalize),
        scale=float(layer.routed_scaling_factor),
    )


def _take_out_zero_experts(
    layer: RoutedExperts, x: Tensor, weights: Tensor, chosen: Tensor
) -> tuple[Tensor, Tensor]:
    """LongCat's router also scores "zero experts", which have no weights and return their input.

    Their share is left with the router, where vLLM collects it after it has summed the ranks'
    outputs. In the result, each choice of a zero expert becomes expert 0 with a weight of 0.
    """
    router = get_forward_context().no_compile_layers[layer.layer_name].router
    if not isinstance(router, ZeroExpertRouter) or router.zero_expert_type != "identity":
        raise UnsupportedError(
            "experts without weights, other than those that return their input",
            "`backend-plugin docs models` lists the models that run.",
        )
    is_zero = chosen >= layer.global_num_experts
    share = (weights * is_zero).sum(1, keepdim=True)
    router._zero_expert_output = (x * share).to(x.dtype)
    return weights.masked_fill(is_zero, 0), chosen.masked_fill(is_zero, 0)
