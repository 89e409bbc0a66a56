"""Holds any device to the reference, through the `Device` and `Ops` protocols alone."""
