"""Takes Python out of forward passes: their ops are recorded, and then called from C++."""
