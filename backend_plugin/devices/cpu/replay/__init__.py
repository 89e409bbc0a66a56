"""Takes Python out of short forward passes: their ops are recorded, and then called from C++."""
