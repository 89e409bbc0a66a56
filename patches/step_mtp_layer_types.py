"""Selects whether host/model/drafters.py restores the layer types of Step-3.5's draft modules."""

from backend_plugin.core.gates import symbol_exists
from backend_plugin.core.patch import Patch

PATCH = Patch(
    name="step_mtp_layer_types",
    reason=(
        "vLLM's own Step-3.5 config drops the layer types of the MTP modules, which then cannot be "
        "built. They are read again from the checkpoint."
    ),
    upstream="https://github.com/vllm-project/vllm/blob/v0.32.0/vllm/transformers_utils/configs/step3p5.py",
    gate=symbol_exists("vllm.transformers_utils.configs.step3p5:Step3p5Config"),
)
