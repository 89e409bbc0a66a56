"""The definition of the ops of LoRA adapters."""


class LowRankOps:
    pass
