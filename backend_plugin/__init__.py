"""vLLM's two entry points into the plugin.

If importing an entry point or selecting a platform fails, vLLM logs the error and serves without
us. This module therefore imports nothing at the top, and `select_platform` hides its failures.
`activate` then runs into the same failure and raises it, and there vLLM lets it stop start-up.
"""


def select_platform() -> str | None:
    """The platform class for this machine, or None to leave it to vLLM.

    Importing vLLM calls this, in any program, so it must change none of a user's settings.
    """
    try:
        from backend_plugin.devices.catalog import choose_device
        from backend_plugin.host.startup.quiet import drop_idle_warnings
        from backend_plugin.system.collector import postpone_first_full_collection
        from backend_plugin.system.forks import start_method_was_given

        start_method_was_given()  # asked now, while the variable is still as the user left it
        entry = choose_device()
        # Try the import here. If it failed inside vLLM, the error would not say what to do.
        if not entry or not entry.load_platform():
            return None
        postpone_first_full_collection()  # most of vLLM's imports are still to come
        drop_idle_warnings()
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
            from backend_plugin.devices.reference.ops import add_missing_ops
            from backend_plugin.host.startup.activation import activate_platform, let_vllm_choose

            try:
                let_vllm_choose()
                platform = entry.load_platform()
            except Exception:
                require_usable_vllm()  # if vLLM is unsupported, report that as the cause
                raise
            activate_platform(entry.platform)
            add_missing_ops(platform.plugin_device())
    except PluginError:
        raise
    except Exception as error:
        raise PluginError(
            f"vllm-backend-plugin could not load: {type(error).__name__}: {error}. "
            "Run `backend-plugin doctor`, then reinstall the package that it names."
        ) from error
