"""Plain data and rules, shared by every device. Nothing here imports vLLM."""
