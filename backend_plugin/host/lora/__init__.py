"""Serves LoRA adapters, through the adapter manager of vLLM."""
