"""Tries the AMX kernels at start-up, and falls back to AVX-512 if they cannot be trusted."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from backend_plugin.core.log import warn_once
from backend_plugin.devices.cpu.extension import Extension
from backend_plugin.devices.cpu.linear import CpuLinearOps

_FALLBACK = "avx512_bf16"
# The two add in different orders, so a result may round the other way.
_TOLERANCE = 2**-6


def check_amx(extension: Extension, library: Any) -> None:
    if extension.amx_is_denied():
        warn_once(
            "This CPU has AMX, but the operating system denies it to this process, so the kernels "
            "use AVX-512. AMX needs Linux 5.16 or newer, and a sandbox that passes on arch_prctl."
        )
    if extension.selected_isa() == "amx" and not _amx_agrees(extension, library):
        extension.select_isa(_FALLBACK)
        warn_once(
            "The AMX kernels gave a wrong result in their trial, so the kernels use AVX-512. "
            "Please report this, with the output of `backend-plugin doctor`."
        )


@cache
def _amx_agrees(extension: Extension, library: Any) -> bool:
    extension.select_isa(_FALLBACK)
    expected = _results(library)
    extension.select_isa("amx")
    return all(
        torch.allclose(one, other, rtol=_TOLERANCE, atol=_TOLERANCE)
        for one, other in zip(_results(library), expected, strict=True)
    )


def _results(library: Any) -> list[Tensor]:
    """The sizes leave partial tiles, and are too small to start the thread pool."""
    generator, ops = torch.Generator().manual_seed(0), CpuLinearOps(library)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu", dtype=torch.bfloat16)

    def integers(*values: int) -> Tensor:
        return torch.tensor(values, dtype=torch.int32)

    x, weight = random(19, 72), random(40, 72) / 8
    results = [ops.linear(x, ops.prepare_linear(weight, None))]
    results.append(ops.linear(x, ops.prepare_quantized_linear(ops.quantize(weight, 4), None)))
    cache, out = x.new_zeros(1, 1, 32, 64), x.new_empty(19, 1, 32)
    library.write_kv_cache.default(cache, random(19, 1, 32), random(19, 1, 32), torch.arange(19))
    batch = integers(0)[None], integers(0, 19), integers(19)
    library.paged_attention.default(out, random(19, 1, 32), cache, *batch, 0.2, 0, 0.0, None, None)
    return [*results, out]
