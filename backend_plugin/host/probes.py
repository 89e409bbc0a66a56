"""The public names of compat/probes.py, at the path that device packages import them from."""

from backend_plugin.compat.probes import call_with_accepted, find_symbol, has_parameter, has_symbol

__all__ = ["call_with_accepted", "find_symbol", "has_parameter", "has_symbol"]
