"""Runs before a model is loaded: activates the plugin, and checks flags and configs."""
