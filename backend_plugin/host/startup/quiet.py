"""Spares a start-up the warnings that no user can act on, and a compiler that nothing needs."""

import logging
import os

_EXPERTS = "vllm.model_executor.layers.fused_moe"
_NO_TRITON = "Failed to import Triton kernels"
# How each such message begins, by the name of its logger. They concern code for GPUs, or packages
# that our installs leave out on purpose.
_IDLE_MESSAGES: dict[str, str | tuple[str, ...]] = {
    "torch._library.triton": "Triton not available",
    "vllm.config.vllm": ("Inductor compilation was disabled", "Model Runner V2 requires Triton"),
    f"{_EXPERTS}.config": _NO_TRITON,
    f"{_EXPERTS}.experts.gpt_oss_triton_kernels_moe": _NO_TRITON,
    f"{_EXPERTS}.oracle.mxfp4": _NO_TRITON,
    "vllm.utils.import_utils": "Module torchcodec.decoders was found but failed to import",
}


def drop_idle_warnings() -> None:
    """Most of them come while vLLM is being imported, so this cannot wait for an engine."""
    for name in _IDLE_MESSAGES:
        logging.getLogger(name).addFilter(_is_worth_showing)


def prevent_background_builds() -> None:
    """Before 0.34, vLLM imports the CUDA kernels of `humming`, which then compile themselves."""
    os.environ.setdefault("HUMMING_DISABLE_PARALLEL_BUILD", "1")


def _is_worth_showing(record: logging.LogRecord) -> bool:
    is_warning = record.levelno >= logging.WARNING
    return not (is_warning and record.getMessage().startswith(_IDLE_MESSAGES[record.name]))
