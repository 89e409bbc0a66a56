"""The gates that shared code asks by name, with `gate_is_open`. None of them changes vLLM."""

import re
import sys

from backend_plugin.core.gates import Component, Facts, Gate, NamedGate, symbol_exists


def _cann_version() -> str:
    """Importing torch_npu sets `torch.version.cann`, to "not known" or text like "8.3.RC1"."""
    text = getattr(sys.modules.get("torch.version"), "cann", None) or ""
    release = re.match(r"\d+\.\d+", text)
    return release[0] if release else ""


GATES = (
    NamedGate(
        name="compressed_splitfuse_mask",
        reason=(
            "A step that mixes prefill, decode and EAGLE3 verification needs a mask with a row for "
            "each token. From CANN 8.3, Ascend's kernels take one fixed triangle instead."
        ),
        upstream="https://github.com/vllm-project/vllm-ascend/pull/4544",
        gate=Gate("CANN is loaded", lambda _: bool(_cann_version()))
        & Component("CANN", lambda _: _cann_version()).at_least("8.3"),
    ),
    NamedGate(
        name="connector_head_counts",
        reason=(
            "The KV connector takes each layer's head count from that layer's own spec, because a "
            "drafter's can differ within a cache group. Newer releases list a spec for each layer. "
            "Older ones have one spec for the group, and nest the layers' in it only if they "
            "differ."
        ),
        upstream="https://github.com/vllm-project/vllm-ascend/pull/11887",
        gate=symbol_exists("vllm.v1.kv_cache_interface:KVCacheLayerConfig"),
    ),
    NamedGate(
        name="hybrid_state_kinds",
        reason=(
            "Hybrid cache allocation follows MambaSpec.mamba_type, which vLLM changed from a "
            "string to an enum. Mistaking one for the other gives gated delta net states Mamba2's "
            "layout."
        ),
        upstream="https://github.com/vllm-project/vllm-gaudi/pull/1449",
        gate=symbol_exists("vllm.v1.attention.backends.registry:MambaAttentionBackendEnum"),
    ),
    NamedGate(
        name="step_mtp_layer_types",
        reason=(
            "vLLM's own Step-3.5 config drops the layer types of the MTP modules, which then "
            "cannot be built. The plugin reads them again from the checkpoint."
        ),
        upstream=(
            "https://github.com/vllm-project/vllm/blob/v0.32.0/vllm/transformers_utils/configs/"
            "step3p5.py"
        ),
        gate=symbol_exists("vllm.transformers_utils.configs.step3p5:Step3p5Config"),
    ),
)


def gate_states(facts: Facts) -> dict[str, bool]:
    """Whether each gate is open for this copy of vLLM, by name."""
    return {named.name: named.gate.is_open(facts) for named in GATES}
