"""Times a library's ways of embedding texts, and finds the fastest of them for the work."""

import time
from collections.abc import Callable, Mapping
from typing import Any

# The model's own limit, from its sentence_bert_config.json.
MAX_TOKENS = 256

# Takes texts and a batch size, and returns a vector for each text, in the texts' order.
Embed = Callable[[list[str], int | None], Any]
Setting = tuple[str, int | None]


class Embedder:
    def __init__(self, ways: Mapping[str, Embed]) -> None:
        self._ways = ways
        self._setting: Setting = (next(iter(ways)), None)

    def __call__(self, action: str, **arguments: Any) -> Any:
        return getattr(self, action)(**arguments)

    def ready(self) -> None:
        """An answer shows that the models are loaded."""

    def tune(self, calls: list[list[str]], batches: list[int | None]) -> str:
        """Keeps the fastest setting, and describes it.

        The slower half drops out after each run but the first, in which libraries compile.
        """
        settings = [(way, batch) for way in self._ways for batch in batches]
        if len(settings) > 1:
            best = {setting: self._seconds(setting, calls) for setting in settings}
        while len(settings) > 1:
            for setting in settings:
                best[setting] = min(best[setting], self._seconds(setting, calls))
            settings = sorted(settings, key=best.__getitem__)[: (len(settings) + 1) // 2]
        way, batch = self._setting = settings[0]
        return f"{way}, batches of {batch}" if len(batches) > 1 else way

    def vectors(self, calls: list[list[str]]) -> list[list[float]]:
        way, batch = self._setting
        return [list(map(float, row)) for texts in calls for row in self._ways[way](texts, batch)]

    def seconds(self, calls: list[list[str]]) -> float:
        return self._seconds(self._setting, calls)

    def _seconds(self, setting: Setting, calls: list[list[str]]) -> float:
        (way, batch), start = setting, time.perf_counter()
        for texts in calls:
            self._ways[way](texts, batch)
        return time.perf_counter() - start
