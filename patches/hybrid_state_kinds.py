"""Selects how host/cache/state_kinds.py reads a recurrent layer's kind."""

from backend_plugin.core.gates import symbol_exists
from backend_plugin.core.patch import Patch

PATCH = Patch(
    name="hybrid_state_kinds",
    reason=(
        "Hybrid cache allocation follows MambaSpec.mamba_type, which is an enum here and was a "
        "string. Mistaking one for the other gives gated delta net states Mamba2's layout."
    ),
    upstream="https://github.com/vllm-project/vllm-gaudi/pull/1449",
    gate=symbol_exists("vllm.v1.attention.backends.registry:MambaAttentionBackendEnum"),
)
