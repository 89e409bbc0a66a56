"""The Ascend device's model runner."""

import torch

from backend_plugin.core.errors import PluginError
from backend_plugin.devices.npu.device import NpuDevice
from backend_plugin.devices.npu.replayer import SIZES
from backend_plugin.host.cache.trial import TrialCache
from backend_plugin.host.model_runner import PluginModelRunner
from backend_plugin.runner.batch import plan_step
from backend_plugin.runner.request import Request, Work
from backend_plugin.runner.sampling.settings import SamplingSettings

# Captured in ascending order, no size can reuse the smaller blocks of the sizes before it.
# They add up to less than three times the largest, and padding can nearly double a step.
_POOL_IN_DECODE_STEPS = 4


class NpuModelRunner(PluginModelRunner):
    device: NpuDevice

    def measure_largest_step(self) -> int:
        """The peak working memory of the largest possible step, beside the graphs' own pool."""
        # A graph that was captured now would keep the addresses of a trial cache.
        replayer, self.calls.replayer = self.calls.replayer, None
        peak = self._measure(self._largest_step())
        if replayer is not None:
            budget = min(self.config.scheduler_config.max_num_batched_tokens, SIZES[-1])
            width = self._decode_width()
            requests = max(1, min(self.config.scheduler_config.max_num_seqs, budget // width))
            peak += _POOL_IN_DECODE_STEPS * self._measure([(1, 1 + width)] * requests)
        self.calls.replayer = replayer
        return peak

    @torch.inference_mode()
    def _measure(self, spans: list[tuple[int, int]]) -> int:
        """Runs each request's span of positions, on a trial cache."""
        try:
            cache = self.cache = TrialCache(self.config, self.device, [end for _, end in spans])
            batch = [
                Work(
                    Request("trial", [0] * end, end, SamplingSettings(), blocks, start), end - start
                )
                for (start, end), blocks in zip(spans, cache.block_ids, strict=True)
            ]
            plan = plan_step(batch, cache.groups_of(self._layer_names))
            peak = self.device.peak_bytes(lambda: self.run_model(batch, plan))
        except torch.OutOfMemoryError as error:
            raise PluginError(
                "The largest step does not fit on the NPU beside the weights. Lower "
                "--max-num-batched-tokens, --max-model-len or --max-num-seqs."
            ) from error
        cache.release()
        return peak

    def _decode_width(self) -> int:
        speculation = self.config.speculative_config
        return 1 + (speculation.num_speculative_tokens if speculation else 0)

    def _largest_step(self) -> list[tuple[int, int]]:
        """Each request's span of positions: the most requests, tokens and context, all at once."""
        scheduler, longest = self.config.scheduler_config, self.config.model_config.max_model_len
        budget = scheduler.max_num_batched_tokens
        least = min(self._decode_width(), longest, budget)
        requests = min(scheduler.max_num_seqs, budget // least)
        spans, spare = list[tuple[int, int]](), budget - requests * least
        for _ in range(requests):
            extra = min(spare, longest - least)
            end = longest if extra or not spans else least
            spans.append((end - least - extra, end))
            spare -= extra
        return spans
