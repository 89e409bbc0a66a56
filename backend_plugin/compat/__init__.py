"""Keeps one wheel working on several vLLM releases: versions, probes, patches and drift."""
