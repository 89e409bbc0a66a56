"""Declared changes to vLLM, one per file. Importing one changes nothing."""
