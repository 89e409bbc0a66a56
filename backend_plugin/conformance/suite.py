"""Every case, and the verdict on one."""

import math
from dataclasses import dataclass

import torch

from backend_plugin.conformance.attention_cases import attention_cases
from backend_plugin.conformance.case import Case, MismatchError
from backend_plugin.conformance.device_cases import device_cases
from backend_plugin.conformance.integer_cases import integer_cases
from backend_plugin.conformance.layer_cases import layer_cases
from backend_plugin.conformance.lookahead_cases import lookahead_cases
from backend_plugin.conformance.low_rank_cases import low_rank_cases
from backend_plugin.conformance.mask_cases import mask_cases
from backend_plugin.conformance.quantized_cases import quantized_cases
from backend_plugin.conformance.recurrent_cases import recurrent_cases
from backend_plugin.conformance.rig import Rig
from backend_plugin.conformance.sampling_cases import sampling_cases
from backend_plugin.conformance.sparse_cases import sparse_cases
from backend_plugin.core.device import Capabilities, Device


@dataclass(frozen=True)
class Outcome:
    error: float | None = None  # None where no finite number describes it
    limit: float | None = None
    detail: str | None = None  # why it failed

    @property
    def passed(self) -> bool:
        return self.detail is None


def all_cases(capabilities: Capabilities) -> list[Case]:
    """The simplest come first, because after one faulty kernel an accelerator may fail the rest."""
    return [
        *device_cases(),
        *layer_cases(),
        *low_rank_cases(),
        *sampling_cases(),
        *(integer_cases() if capabilities.integer_weights else ()),
        *(quantized_cases() if capabilities.integer_weights else ()),
        *attention_cases(capabilities),
        *mask_cases(capabilities),
        *(lookahead_cases(capabilities) if capabilities.lookahead_attention else ()),
        *(sparse_cases(capabilities) if capabilities.sparse_attention else ()),
        *recurrent_cases(),
        *(recurrent_cases(["general_delta_rule"]) if capabilities.general_delta_rule else ()),
        *(recurrent_cases(["mamba1_scan"]) if capabilities.mamba1_scan else ()),
    ]


def run_case(case: Case, device: Device, dtype: torch.dtype) -> Outcome:
    """The caller must have started `device`."""
    try:
        with torch.inference_mode(case.only_ops):
            found = case.measure(Rig(device, dtype))
    except MismatchError as error:
        return Outcome(detail=str(error))
    except Exception as error:
        return Outcome(detail=f"raised {type(error).__name__}: {error}")
    passed = found.error <= found.limit
    finite = found.error if math.isfinite(found.error) else None
    return Outcome(finite, found.limit, None if passed else found.detail)
