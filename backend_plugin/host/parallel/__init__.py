"""Tensor and pipeline parallelism: process groups, collectives and Ray."""
