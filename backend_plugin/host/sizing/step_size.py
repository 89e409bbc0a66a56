"""The default size of a step, where the machine's CPUs run the model.

Every running stream waits for the whole step, so a step should hold about as many tokens as the
threads compute in a moment. vLLM would choose by the device's memory, which here is all of the RAM.
"""

from vllm.config import ModelConfig, ParallelConfig
from vllm.engine.arg_utils import EngineArgs

from backend_plugin.core.device import Device
from backend_plugin.core.errors import PluginError
from backend_plugin.host.media.whole_images import sees_whole_images, tokens_for_item
from backend_plugin.host.sizing.threads import budget_of_rank
from backend_plugin.host.sizing.workload import Workload
from backend_plugin.settings import Options

_STEP_SECONDS = 0.5
# With smaller steps a whole prompt would take longer, and larger ones would not speed it up.
_FEWEST_TOKENS, _MOST_TOKENS = 256, 2048
# With fewer rows than this, an expert's GEMM is limited by the time to read its weights.
_ROWS_PER_EXPERT = 32
_MOST_REQUESTS = 256
# A drafter's checkpoint may set the number of drafts, and vLLM reads it after the step is sized.
_MOST_IMPLIED_DRAFTS = 31


def default_step(
    arguments: EngineArgs,
    model: ModelConfig,
    parallel: ParallelConfig,
    device: Device,
    is_offline: bool,
) -> tuple[int, int]:
    """The defaults of `--max-num-batched-tokens` and `--max-num-seqs`."""
    transfer = arguments.kv_transfer_config
    has_streams = not is_offline and not (transfer and transfer.is_kv_producer)
    # Without chunking, a step must hold a whole image.
    whole_images = arguments.disable_chunked_mm_input or model.is_mm_prefix_lm
    if arguments.max_num_batched_tokens or not has_streams or whole_images:
        return max(_MOST_TOKENS, arguments.max_num_seqs or 0), _MOST_REQUESTS
    workload = Workload.of(model)
    threads = _threads(arguments, parallel, device) * parallel.tensor_parallel_size
    affordable = _STEP_SECONDS * threads * device.capabilities.thread_speed
    affordable /= workload.multiplies_per_token
    wanted = max(affordable, _FEWEST_TOKENS, _ROWS_PER_EXPERT * workload.tokens_per_expert_row)
    tokens = min(_MOST_TOKENS, 1 << (int(wanted).bit_length() - 1))
    # Half of a step stays free for prompts, however many requests are decoding.
    return max(tokens, 2 * (arguments.max_num_seqs or 0)), min(_MOST_REQUESTS, tokens // 2)


def least_default_step(arguments: EngineArgs, model: ModelConfig) -> int:
    """The tokens of a step that holds the largest image or video whole, beside any drafts.

    vLLM's own floor leaves no room for drafts, and a short --max-model-len can undercut it.
    """
    if not sees_whole_images(model) or not (largest := arguments._get_min_mm_batched_tokens(model)):
        return 0
    asked = (arguments.speculative_config or {}).get("num_speculative_tokens")
    drafts = max(int(asked or arguments.spec_tokens or 0), _MOST_IMPLIED_DRAFTS)
    return tokens_for_item(largest[0], drafts)


def _threads(arguments: EngineArgs, parallel: ParallelConfig, device: Device) -> int:
    try:
        return budget_of_rank(parallel, Options.parse(arguments.additional_config), device).threads
    except PluginError:
        return 1  # `check_threads` reports the error, together with any other problems
