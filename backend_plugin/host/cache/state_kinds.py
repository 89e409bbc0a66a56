"""The one place that reads `MambaSpec.mamba_type`.

vLLM changed it from a string to an enum, and comparing it with the wrong one of the two is false
without any error.
"""

from enum import Enum

from backend_plugin.compat.patching import gate_is_open
from backend_plugin.core.errors import UnsupportedError


class StateKind(Enum):
    GATED_DELTA = "gated delta net"
    LIGHTNING = "lightning attention"
    MAMBA1 = "Mamba1"
    MAMBA2 = "Mamba2"
    SHORT_CONVOLUTION = "short convolution"


_BY_STRING = {
    "gdn_attention": StateKind.GATED_DELTA,
    "linear_attention": StateKind.GATED_DELTA,
    "mamba1": StateKind.MAMBA1,
    "mamba2": StateKind.MAMBA2,
    "short_conv": StateKind.SHORT_CONVOLUTION,
}
_BY_MEMBER_NAME = {
    "GDN_ATTN": StateKind.GATED_DELTA,
    "LINEAR": StateKind.LIGHTNING,  # not the recurrence that the string of that name stands for
    "MAMBA1": StateKind.MAMBA1,
    "MAMBA2": StateKind.MAMBA2,
    "SHORT_CONV": StateKind.SHORT_CONVOLUTION,
}


def state_kind(mamba_type: object) -> StateKind:
    kind = None
    if isinstance(mamba_type, str):
        kind = _BY_STRING.get(mamba_type)
    elif isinstance(mamba_type, Enum) and gate_is_open("hybrid_state_kinds"):
        kind = _BY_MEMBER_NAME.get(mamba_type.name)
    if kind is None:
        raise UnsupportedError(
            f"recurrent layers of the kind {getattr(mamba_type, 'name', mamba_type)}",
            f"The kinds that run are: {', '.join(known.value for known in StateKind)}.",
        )
    return kind
