"""The plugin's worker, with clocks around the loading of the model and the rounding within it."""

import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

from backend_plugin.host.current import current_device
from backend_plugin.host.worker import PluginWorker


class TimedWorker(PluginWorker):
    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        self._cpu_seconds: dict[str, float] = defaultdict(float)
        ops = current_device().ops
        with patch.object(ops, "quantize", self._timed("rounding", ops.quantize)):
            self._timed("loading", super().load_model)(load_dummy_weights=load_dummy_weights)

    def cpu_seconds(self) -> dict[str, float]:
        return self._cpu_seconds

    def _timed(self, phase: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            start = time.process_time()
            result = function(*args, **kwargs)
            self._cpu_seconds[phase] += time.process_time() - start
            return result

        return timed
