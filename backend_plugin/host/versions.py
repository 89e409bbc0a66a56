"""The public names of compat/versions.py, at the path that device packages import them from."""

from backend_plugin.compat.versions import VLLM, is_open, version_is

__all__ = ["VLLM", "is_open", "version_is"]
