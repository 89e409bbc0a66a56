"""An OpenAI-compatible server that pairs each request with a prefiller and a decoder.

It imports neither torch nor vLLM.
"""
