"""The public names of compat/patching.py, at the path that device packages import them from."""

from backend_plugin.compat.patching import patch_is_active

__all__ = ["patch_is_active"]
