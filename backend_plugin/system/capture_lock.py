"""Keeps other threads off the device while the engine's thread captures a graph."""

import threading

# Held for a whole capture, and by any other thread while it copies from or to the device, or waits
# for it. CANN's thread-local capture mode should make this needless, but xLLM's developers saw
# another stream's copy break a capture even then: https://github.com/xLLM-AI/xllm/pull/604
# Take it before any lock that a forward pass may need.
CAPTURE_LOCK = threading.RLock()
