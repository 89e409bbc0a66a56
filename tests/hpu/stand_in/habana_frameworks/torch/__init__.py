from habana_frameworks.torch import allocator, compiler, ops  # noqa: F401

allocator.install()
