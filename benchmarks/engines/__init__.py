"""Whole engines side by side: ours, vLLM's CPU build and llama.cpp."""
