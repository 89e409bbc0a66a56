"""The plugin's worker, with a clock around the loading of the model."""

import time

from backend_plugin.host.worker import PluginWorker


class TimedWorker(PluginWorker):
    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        start = time.process_time()
        super().load_model(load_dummy_weights=load_dummy_weights)
        self._loading_cpu_seconds = time.process_time() - start

    def loading_cpu_seconds(self) -> float:
        return self._loading_cpu_seconds
