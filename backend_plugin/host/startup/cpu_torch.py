"""Makes a torch that is built for no accelerator accept vLLM's calls to tidy up after one."""

import torch

from backend_plugin.compat.patching import rebind


def ignore_accelerator_caches() -> None:
    if torch.accelerator.current_accelerator() is None:
        # Older versions of torch lack the second.
        names = [x for x in ("empty_cache", "empty_host_cache") if hasattr(torch.accelerator, x)]
        rebind("cpu_build_of_torch", torch.accelerator, **dict.fromkeys(names, lambda: None))
