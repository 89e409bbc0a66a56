"""Gives a drafter process groups of its own. host/parallel/process_groups.py rebinds them."""

from backend_plugin.core.gates import ALWAYS
from backend_plugin.core.patch import Patch

PATCH = Patch(
    name="drafter_process_groups",
    reason=(
        "vLLM's layers read their tensor-parallel and pipeline groups from globals. A drafter runs "
        "whole on the last pipeline stage, and may be unsharded, so it needs other groups while it "
        "is built or run."
    ),
    remove_when="every supported vLLM has a public way to choose both groups for one model.",
    upstream="https://github.com/vllm-project/vllm/blob/v0.35.0/vllm/distributed/parallel_state.py",
    gate=ALWAYS,
    late_targets=("vllm.distributed.parallel_state:_TP", "vllm.distributed.parallel_state:_PP"),
)
