"""Speculative decoding: proposes draft tokens, which runner/step.py verifies."""
