"""How our time and memory grow from 100 to 1,000 passages in one call."""

from functools import partial

from benchmarks.engines.report import Comparison
from benchmarks.retrieval.lab import OURS, Lab
from benchmarks.retrieval.models import MINILM, folder
from benchmarks.retrieval.results import Findings
from benchmarks.retrieval.texts import PASSAGE_WORDS, cut_texts

_COUNTS = (100, 1000)


def growth(lab: Lab) -> Findings:
    work = {f"{count:,} passages": [cut_texts(count, PASSAGE_WORDS)] for count in _COUNTS}
    with lab.started({OURS: partial(lab.ours, "vllm_embedder", folder(MINILM))}) as contenders:
        if not (engine := contenders.get(OURS)):
            return
        # The smaller comes first, or it would be charged with the pages that the larger left.
        idle = engine.ask(action="peak_bytes", calls=[])
        peaks = [engine.ask(action="peak_bytes", calls=calls) for calls in work.values()]
        seconds = lab.in_turns(
            {name: partial(engine.ask, action="seconds", calls=work[name]) for name in work}
        )
    few, many = work
    compare = partial(Comparison, baseline=few, less_is_better=True)
    yield compare(f"Time, {many}", "s", seconds[many], theirs=seconds[few])
    for title, start in (("Peak memory", 0), ("Peak memory beyond an idle engine's", idle)):
        small, large = ((peak - start) / 1e6 for peak in peaks)
        yield compare(f"{title}, {many}", "MB", [large], theirs=[small])
