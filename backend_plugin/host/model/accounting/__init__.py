"""Checks that a checkpoint fills every parameter, and that each of its tensors fits."""
