"""The gated RMS norms that follow a recurrence, each as one call to the device."""

from torch import Tensor
from vllm.model_executor.layers.layernorm import RMSNormGated
from vllm.model_executor.layers.mamba.mamba_mixer2 import Mixer2RMSNormGated

from backend_plugin.core.ops import Gating, Ops
from backend_plugin.host.layers.base import OnDevice, substitute

_GATINGS = {
    ("silu", False): Gating.SILU_BEFORE,
    ("silu", True): Gating.SILU_AFTER,
    ("sigmoid", True): Gating.SIGMOID_AFTER,
}


def _fits_op(x: Tensor, gate: Tensor, weight: Tensor) -> bool:
    same_form = x.shape == gate.shape and x.dtype == gate.dtype == weight.dtype
    return same_form and x.stride(-1) == gate.stride(-1) == 1


def _in_groups(
    ops: Ops, size: int, x: Tensor, gate: Tensor, weight: Tensor, epsilon: float, gating: Gating
) -> Tensor:
    x, gate, weight = (one.unflatten(-1, (-1, size)) for one in (x, gate, weight))
    return ops.gated_rms_norm(x, gate, weight, epsilon, gating).flatten(-2)


class PluginGatedNorm(OnDevice, RMSNormGated):
    def forward_oot(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        gating = _GATINGS.get((self.activation.replace("swish", "silu"), self.norm_before_gate))
        if gating is None or z is None or not _fits_op(x, z, self.weight):
            return self.forward_native(x, z)
        size = self.group_size or x.shape[-1]
        return _in_groups(self.ops, size, x, z, self.weight, self.eps, gating)


class PluginMamba2Norm(OnDevice, Mixer2RMSNormGated):
    def forward_oot(self, x: Tensor, gate: Tensor) -> Tensor:
        spans_ranks = self.n_groups % self.tp_size != 0
        if spans_ranks or not self.use_rms_norm or not _fits_op(x, gate, self.weight):
            return self.forward_native(x, gate)
        weight, epsilon = self.weight, self.variance_epsilon
        return _in_groups(self.ops, self.group_size, x, gate, weight, epsilon, Gating.SILU_BEFORE)


def register_gated_norms() -> None:
    substitute(RMSNormGated, PluginGatedNorm)
    substitute(Mixer2RMSNormGated, PluginMamba2Norm)
