"""The oracle: short, plain torch, on any torch device."""
