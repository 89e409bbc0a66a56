"""Lets `vllm serve` fork its engine. host/startup/engine_fork.py rebinds the server's set-up."""

from backend_plugin.core.gates import ALWAYS
from backend_plugin.core.patch import Patch

PATCH = Patch(
    name="forked_engine",
    reason=(
        "`vllm serve` spawns its engine, for the sake of accelerators. The engine then imports "
        "vLLM all over again, which on a CPU is a third of the time to the first token."
    ),
    remove_when="a platform can say how its engine is to be started.",
    upstream=(
        "https://github.com/vllm-project/vllm/blob/v0.35.0/vllm/entrypoints/common/startup.py"
    ),
    gate=ALWAYS,
    late_targets=("vllm.entrypoints.launchers.api_server.entry:setup_server",),
)
