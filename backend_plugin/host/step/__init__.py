"""Translates between vLLM's scheduler and the runner, once in each step."""
