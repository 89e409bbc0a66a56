"""The adapter to vLLM."""
