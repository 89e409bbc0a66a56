"""Every call into Intel's PyTorch bridge. Importing this module loads neither it nor torch."""

import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from importlib import import_module, metadata, util
from typing import TYPE_CHECKING

from backend_plugin.core.errors import PluginError

if TYPE_CHECKING:
    from torch import Tensor, dtype

TORCH_DEVICE = "hpu"  # without an index: a process has one card
COMPILE_BACKEND = "hpu_backend"
COLLECTIVE_BACKEND = "hccl"
VISIBLE_MODULES = "HABANA_VISIBLE_MODULES"
MODULE_ID = "HLS_MODULE_ID"

_PACKAGE = "habana_frameworks"
_DISTRIBUTION = "habana-torch-plugin"
_HOW_TO_GET = (
    "It comes with Intel's Gaudi software, from Intel's installer or container images "
    "(https://docs.habana.ai), and works only with the torch release that it was built for."
)
_NO_CARD = (
    f"{_PACKAGE} finds no Gaudi card. Check the driver with `hl-smi`, and in a container "
    "use Intel's runtime. BACKEND_PLUGIN_DEVICE=cpu serves without a card."
)
_NO_CARD_STATUS = 3
_PROBE = f"import {_PACKAGE}.torch.hpu as hpu; exit(0 if hpu.is_available() else {_NO_CARD_STATUS})"
_PROBE_SECONDS = 120


def detect() -> bool:
    """A broken install counts as found, so that start-up reports it instead of using the CPU."""
    if not _is_installed():
        return False
    try:
        return bool(import_module(f"{_PACKAGE}.torch.hpu").is_available())
    except Exception:
        return True


def diagnose() -> list[str]:
    """What is wrong with the bridge. A child process looks, as it can break `import torch`."""
    if not _is_installed():
        return []
    command = [sys.executable, "-c", _PROBE]
    try:
        probe = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_PROBE_SECONDS
        )
    except subprocess.TimeoutExpired:
        return [f"{_PACKAGE} did not load in {_PROBE_SECONDS} s. Check the driver with `hl-smi`."]
    if probe.returncode == _NO_CARD_STATUS:
        return [_NO_CARD]
    if probe.returncode:
        lines = probe.stderr.strip().splitlines()
        return [_broken(lines[-1] if lines else f"exit status {probe.returncode}")]
    return []


def _is_installed() -> bool:
    return util.find_spec(_PACKAGE) is not None


def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "unknown"


def _broken(cause: str) -> str:
    return (
        f"{_PACKAGE} ({_version(_DISTRIBUTION)}) does not load beside torch {_version('torch')}: "
        f"{cause.rstrip('.')}. {_HOW_TO_GET} If pip has replaced Intel's torch, go back to Intel's "
        "image, and follow the install steps in `backend-plugin docs gaudi`. "
        "To serve on the CPU instead, set "
        "TORCH_DEVICE_BACKEND_AUTOLOAD=0 and BACKEND_PLUGIN_DEVICE=cpu."
    )


class Bridge:
    """Constructing this claims no card, because a card serves one process: the worker."""

    def __init__(self) -> None:
        if not _is_installed():
            raise PluginError(
                f"The hpu device needs {_PACKAGE}, which is not installed. {_HOW_TO_GET} "
                "Unset BACKEND_PLUGIN_DEVICE to serve on another device."
            )
        os.environ.setdefault("PT_HPU_WEIGHT_SHARING", "0")
        try:
            self.lazy = bool(import_module(f"{_PACKAGE}.torch.utils.internal").is_lazy())
            if self.lazy:
                os.environ.setdefault("PT_HPU_ENABLE_LAZY_COLLECTIVES", "true")
            self._torch = import_module("torch")
            self._core = import_module(f"{_PACKAGE}.torch.core")
            self._hpu = import_module(f"{_PACKAGE}.torch.hpu")
            import_module(f"{_PACKAGE}.torch.distributed.hccl")  # registers the backend
            kernels = import_module(f"{_PACKAGE}.torch.hpex.kernels")
            self._sdpa, self._rotate = kernels.FusedSDPA, kernels.apply_rotary_pos_emb
            self._rotary_modes = kernels.RotaryPosEmbeddingMode
            self._norm = import_module(f"{_PACKAGE}.torch.hpex.normalization").FusedRMSNorm
        except Exception as error:
            raise PluginError(_broken(f"{type(error).__name__}: {error}")) from error
        if not self._hpu.is_available():
            raise PluginError(_NO_CARD)
        self.version = _version(_DISTRIBUTION)

    def card_count(self) -> int:
        return self._hpu.device_count()

    def card_name(self) -> str:
        return self._hpu.get_device_name()

    def largest_float8(self) -> float:
        """Gaudi 2 keeps E4M3's highest exponent for infinity and NaN, and later cards do not."""
        return 240.0 if self.card_name().upper().startswith("GAUDI2") else 448.0

    def free_and_total_memory(self) -> tuple[int, int]:
        return self._hpu.mem_get_info()

    def memory_statistics(self) -> dict[str, int]:
        """Under torch's names. The bridge reserves its whole pool when it takes the card."""
        statistics = self._hpu.memory_stats()
        return {
            "allocated_bytes.all.current": statistics["InUse"],
            "allocated_bytes.all.peak": statistics["MaxInUse"],
            "reserved_bytes.all.current": statistics["Limit"],
            "reserved_bytes.all.peak": statistics["Limit"],
        }

    def reset_peak_memory(self) -> None:
        self._hpu.reset_peak_memory_stats()

    def reset_accumulated_memory(self) -> None:
        self._hpu.reset_accumulated_memory_stats()

    def peak_memory_of(self, work: Callable[[], None]) -> int:
        """The most bytes that `work` holds at once, beyond those that it leaves allocated."""
        self.synchronize()
        self.reset_peak_memory()
        work()
        self.synchronize()
        free, total = self.free_and_total_memory()
        return max(0, self._hpu.max_memory_allocated() - (total - free))

    def mark_step(self) -> None:
        """Submit what lazy mode has collected."""
        if self.lazy:
            self._core.mark_step()

    def synchronize(self) -> None:
        self.mark_step()
        self._hpu.synchronize()

    def record_event(self) -> Callable[[], None]:
        """Return a function that waits for all work that was submitted before this call."""
        event = self._hpu.Event()
        event.record()
        return event.synchronize

    def attention(
        self, query: "Tensor", key: "Tensor", value: "Tensor", mask: "Tensor | None", scale: float
    ) -> "Tensor":
        """On [batch, heads, tokens, size]. The op takes a mask or `is_causal`, but never both."""
        # The float32 softmax mode exists only for bfloat16 inputs.
        softmax = "fp32" if query.dtype.itemsize == 2 else "None"
        return self._sdpa.apply(
            query, key, value, mask, 0.0, mask is None, scale, softmax, True, None, "right"
        )

    def rms_norm(self, x: "Tensor", weight: "Tensor", epsilon: float) -> "Tensor":
        return self._norm.apply(x.reshape(1, -1, x.shape[-1]), weight, epsilon).view(x.shape)

    def rotate(self, x: "Tensor", cos: "Tensor", sin: "Tensor", neox_style: bool) -> "Tensor":
        """`x` is [tokens, heads, size], and the others are [tokens, 1, size]."""
        mode = self._rotary_modes.BLOCKWISE if neox_style else self._rotary_modes.PAIRWISE
        return self._rotate(x, cos, sin, None, 0, mode)

    def mix_experts(
        self,
        x: "Tensor",
        chosen: "Tensor",
        weights: "Tensor",
        up: Sequence["Tensor"],
        down: Sequence["Tensor"],
        activation: str,
        inputs_first: bool,
    ) -> "Tensor":
        """Each expert's matrix is [outputs, inputs], or the reverse with `inputs_first`."""
        return self._torch.ops.hpu.mixture_of_experts.fused_weights(
            x, chosen, weights, list(up), list(down), not inputs_first, activation, 0, len(up) - 1
        )

    def round_to_float8(self, x: "Tensor", factors: "Tensor") -> "Tensor":
        """The E4M3 codes of `x` times `factors`."""
        torch = self._torch
        return torch.ops.hpu.cast_to_fp8_v2(x, factors, False, False, torch.float8_e4m3fn)[0]

    def multiply_float8(
        self,
        x: "Tensor",
        x_scales: "Tensor",
        weight: "Tensor",
        weight_scales: "Tensor",
        bias: "Tensor | None",
        out_dtype: "dtype",
    ) -> "Tensor":
        """`weight` is [outputs, inputs]. The scales are [tokens, 1] and [outputs]."""
        return self._torch.ops.hpu.fp8_gemm_v2(
            x, False, weight, True, None, out_dtype, x_scales, weight_scales, bias, False
        )

    def widen_four_bits(self, words: "Tensor", scales: "Tensor", zeros: "Tensor") -> "Tensor":
        return self._torch.ops.hpu.convert_from_uint4(words, scales, zeros, scales.dtype)
