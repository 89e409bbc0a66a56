"""Benchmarks. Run each as a module from the repository root; docs/performance.md has the method."""
