"""Simulates a machine with more cores than this one has."""
