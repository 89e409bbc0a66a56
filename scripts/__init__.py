"""Helpers of the Makefile. None is part of the distribution."""
