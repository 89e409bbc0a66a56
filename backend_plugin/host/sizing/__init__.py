"""Decides how much a rank takes: threads, tokens in a step, and memory for the KV cache."""
