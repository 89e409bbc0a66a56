"""The CPU device, on the C++ ops in csrc/."""
