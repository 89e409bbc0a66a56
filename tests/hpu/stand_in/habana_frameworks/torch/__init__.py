import torch

from habana_frameworks import calls
from habana_frameworks.torch.utils.internal import is_lazy


@torch._dynamo.register_backend
def hpu_backend(graph, inputs):
    assert not is_lazy(), "lazy mode has no torch.compile"
    calls["compile"] += 1
    return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
