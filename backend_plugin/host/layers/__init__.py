"""vLLM's layers, rebuilt on the device's ops."""
