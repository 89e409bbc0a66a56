"""The backend for torch.compile. Like Intel's, it keeps writes to inputs in the graph."""

from torch._dynamo import register_backend
from torch._dynamo.backends.common import aot_autograd

from habana_frameworks import calls
from habana_frameworks.torch.utils.internal import is_lazy

# Each is called with every graph that Intel's own passes would get, and with its inputs.
observers = []


@register_backend
def hpu_backend(graph, inputs):
    assert not is_lazy(), "lazy mode has no torch.compile"
    calls["compile"] += 1

    def observed(functional, examples):
        for observe in observers:
            observe(functional.graph, inputs)
        return functional.forward

    compile_ = aot_autograd(
        fw_compiler=observed, inference_compiler=observed, keep_inference_input_mutations=True
    )
    return compile_(graph, inputs)
