"""Everything that the plugin rebinds in vLLM, one patch to a file.

Importing a file changes nothing. docs/new-vllm.md explains how patches are applied.
"""
