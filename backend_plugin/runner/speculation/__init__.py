"""Guessing tokens ahead. runner/step.py verifies the guesses."""
