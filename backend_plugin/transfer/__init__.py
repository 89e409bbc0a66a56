"""Moves KV caches from prefill instances to decode instances, layer by layer."""
