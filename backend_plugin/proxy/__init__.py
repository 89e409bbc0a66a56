"""The proxy for disaggregated serving: an OpenAI-compatible server in front of vLLM servers.

It pairs each request with a prefill instance, which computes the prompt, and a decode instance,
which generates the answer. Names and messages shorten these to `prefiller` and `decoder`.

It is a program of its own, and imports neither vLLM, torch nor numpy.
docs/disaggregated-serving.md describes it.
"""
