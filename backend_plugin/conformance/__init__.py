"""Compares any device with the reference device, using only the `Device` and `Ops` protocols."""
