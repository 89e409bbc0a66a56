"""The definition of the sampling ops."""


class SamplingOps:
    pass
