"""A stand-in for CANN and a chip, beneath the real torch-npu wheel.

Tensors are real `npu` tensors, and each op passes through torch_npu's own C++ front end, which
checks its arguments, allocates its outputs and launches a kernel. The stand-in counts that launch,
and computes the result on the CPU. It shows nothing of CANN's own kernels, or of speed.
"""

import os


def autoload():
    import torch
    import torch_npu  # noqa: F401

    # Without CANN's variables, that import has already failed.
    assert os.environ["TASK_QUEUE_ENABLE"] == "0"
    from tests.npu.pretend_cann import front_end, hccl
    from tests.npu.pretend_cann.kernels import KERNELS

    torch.version.cann = KERNELS.cann
    front_end.install()
    hccl.install()
