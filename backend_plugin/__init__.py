"""vLLM's two entry points into the plugin.

vLLM logs and drops an error from importing an entry point or from selecting a platform, then
serves without us. So this module imports nothing at the top, `select_platform` keeps quiet about
failures, and `activate`, whose errors vLLM lets through, meets them again and stops start-up.
"""


def select_platform() -> str | None:
    """The platform class for this machine, or None to leave it to vLLM."""
    try:
        from backend_plugin.devices.catalog import choose_device
        from backend_plugin.system.collector import postpone_full_collection

        entry = choose_device()
        # vLLM would import the class next, where a failure gives no hint of what to do.
        if not entry or not entry.load_platform():
            return None
        postpone_full_collection()  # most of vLLM's imports are still to come
        return entry.platform
    except Exception:
        return None


def activate() -> None:
    """Prepare this process for the chosen device, or stop start-up with the reason."""
    from backend_plugin.core.errors import PluginError

    try:
        from backend_plugin.devices.catalog import choose_device

        if entry := choose_device():
            from backend_plugin.compat.support import require_usable_vllm
            from backend_plugin.host.startup.activation import activate_platform, let_vllm_choose

            try:
                let_vllm_choose()
                entry.load_platform()
            except Exception:
                require_usable_vllm()  # an unsupported vLLM would be the cause
                raise
            activate_platform(entry.platform)
    except PluginError:
        raise
    except Exception as error:
        raise PluginError(
            f"vllm-backend-plugin could not load: {type(error).__name__}: {error}. "
            "Run `backend-plugin doctor`, then reinstall the package that it names."
        ) from error
