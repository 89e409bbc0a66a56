"""Whether vLLM can serve on this machine without us."""

from backend_plugin.core.log import logger


def vllm_has_own_accelerator() -> bool:
    # vLLM calls this while it imports itself, so the import waits until now.
    from vllm.platforms import builtin_platform_plugins

    for name, detect in builtin_platform_plugins.items():
        try:
            if name != "cpu" and detect() is not None:
                return True
        except Exception as error:  # as for vLLM, a detector that fails has found nothing
            logger.debug("vLLM's %s detector failed: %s", name, error)
    return False
