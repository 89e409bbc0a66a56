"""Says when a vendor kernel gives way to plain torch."""

import torch

from backend_plugin.core.log import warn_once


# With this decorator torch.compile calls it once while tracing. A traced log call breaks the graph.
@torch.compiler.assume_constant_result
def note_fallback(kernel: str, case: str) -> None:
    warn_once(f"{kernel} is not used for {case}, which runs in plain torch.")


def note_dequantized(case: str) -> None:
    warn_once(
        f"No op of Intel's takes {case}. They are dequantized as they load, and take as much of "
        "the card's memory as an unquantized model's."
    )
