"""Integer weights: rounded while a model loads, or read from a quantized checkpoint."""
