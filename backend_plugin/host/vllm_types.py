"""vLLM's classes that devices need for their annotations, since a device may not import vLLM.

`backend-plugin drift` follows an annotation through this module. Import it under `TYPE_CHECKING`
in a platform's module, which is loaded while vLLM is still importing itself.
"""

from vllm.config import VllmConfig
from vllm.v1.kv_cache_layout import KVCacheLayout

__all__ = ["KVCacheLayout", "VllmConfig"]
