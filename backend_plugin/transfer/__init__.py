"""Moves KV caches from prefill instances to decode instances, layer by layer.

Names and messages shorten the two to `prefiller` and `decoder`; vLLM's `kv_role` calls them
producer and consumer. docs/disaggregated-serving.md has a diagram of the handshake.

The proxy imports `channel`, `hosts` and `tickets`, so those must not import torch or numpy.
"""
