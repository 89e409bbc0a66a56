"""Norms and activations that take one call to the device each."""

from torch import Tensor
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm

from backend_plugin.core.ops import Activation
from backend_plugin.host.layers.base import OnDevice, substitute


def _fits_norm_op(x: Tensor, weight: Tensor | None, residual: Tensor | None) -> bool:
    """Some models mix dtypes or pass transposed views, which vLLM's plain torch handles."""
    return (
        x.stride(-1) == 1
        and (weight is None or (weight.dtype == x.dtype and weight.dim() == 1))
        and (residual is None or (residual.dtype == x.dtype and residual.stride(-1) == 1))
    )


class PluginRMSNorm(OnDevice, RMSNorm):
    def forward_oot(
        self, x: Tensor, residual: Tensor | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        weight = self.weight if self.has_weight else None
        if self.variance_size_override is not None or not _fits_norm_op(x, weight, residual):
            return self.forward_native(x, residual)
        out = self.ops.rms_norm(x, weight, self.variance_epsilon, residual)
        return out if residual is None else (out, residual)


class PluginGemmaRMSNorm(OnDevice, GemmaRMSNorm):
    def forward_oot(
        self, x: Tensor, residual: Tensor | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        if not _fits_norm_op(x, self.weight, residual):
            return self.forward_native(x, residual)
        out = self.ops.rms_norm(x, self.weight, self.variance_epsilon, residual, weight_offset=1.0)
        return out if residual is None else (out, residual)


class PluginSiluAndMul(OnDevice, SiluAndMul):
    def forward_oot(self, x: Tensor) -> Tensor:
        return self.ops.gated_activation(x, Activation.SILU)


class PluginGeluAndMul(OnDevice, GeluAndMul):
    def forward_oot(self, x: Tensor) -> Tensor:
        exact = self.approximate == "none"
        return self.ops.gated_activation(x, Activation.GELU if exact else Activation.GELU_TANH)


def register_fused_layers() -> None:
    substitute(RMSNorm, PluginRMSNorm)
    substitute(GemmaRMSNorm, PluginGemmaRMSNorm)
    substitute(SiluAndMul, PluginSiluAndMul)
    substitute(GeluAndMul, PluginGeluAndMul)
