"""Embedding and transcription side by side: ours, and the libraries that do them on CPUs."""
