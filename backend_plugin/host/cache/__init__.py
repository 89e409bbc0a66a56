"""The KV cache: what each layer needs, what vLLM's planner makes of it, and its tensors."""
