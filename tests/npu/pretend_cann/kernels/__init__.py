"""CPU kernels behind torch_npu's own ops.

The front end checks ranks and some types. Each kernel first checks the further limits in the
vendor's documentation, and then computes the documented formula. None uses the plugin's code.
"""

import json
import os
from collections import Counter
from dataclasses import dataclass, field

from tests.npu.pretend_cann.kernels.attention import AttentionKernels
from tests.npu.pretend_cann.kernels.elementwise import ElementwiseKernels
from tests.npu.pretend_cann.kernels.experts import ExpertKernels
from tests.npu.pretend_cann.kernels.products import ProductKernels
from tests.npu.pretend_cann.kernels.recurrent import RecurrentKernels
from tests.npu.pretend_cann.kernels.sampling import SamplingKernels


@dataclass
class Kernels(
    AttentionKernels,
    ElementwiseKernels,
    ExpertKernels,
    ProductKernels,
    RecurrentKernels,
    SamplingKernels,
):
    """What one build of CANN can do. The defaults are a recent one, as its users report it."""

    cann: str = "9.1.0"
    chip: str = "Ascend910B3"
    fused_head_sizes: tuple = (64, 128, 192, 256)
    any_decay: bool = True
    float32_state: bool = False  # in the recurrent delta rule, as in vllm-ascend's build of it
    longest_latent_query: int = 2**31
    absent: tuple = ()  # ops that this build lacks
    wrong: tuple = ()  # ops whose first result is not what the documentation says
    # Two readings of the window that the sources leave open.
    window_slack: int = 0
    decode_ignores_window: bool = False
    calls: Counter = field(default_factory=Counter)

    def call(self, name, *args, **kwargs):
        if name in self.absent:
            raise (OSError if name[0] == "_" else RuntimeError)(f"{name} is not in this CANN")
        self.calls[name] += 1
        result = getattr(self, name)(*args, **kwargs)
        if name in self.wrong:
            (result[0] if isinstance(result, list | tuple) else result).mul_(-2)
        return result


KERNELS = Kernels(**json.loads(os.environ.get("PRETEND_CANN", "{}")))
