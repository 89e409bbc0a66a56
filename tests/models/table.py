"""Writes the catalogue's outcomes into docs/models.md: `python -m tests.models.table`."""

import re
import textwrap
from itertools import groupby

from tests.models.catalogue import CASES
from tests.support.tools import ROOT

PAGE = ROOT / "docs/models.md"
_START = "<!-- Written by `python -m tests.models.table`, from tests/models/catalogue.py. -->"
_END = "<!-- End of the written part. -->"


def with_table(page):
    table = "\n".join([_START, "", *_lines(), "", _END])
    written, count = re.subn(f"(?s){re.escape(_START)}.*{re.escape(_END)}", lambda _: table, page)
    assert count == 1, f"{PAGE} has lost the comments around its table"
    return written


def _lines():
    agreeing = [case for case in CASES if not case.refusal and not case.unchecked]
    plain = _names(case for case in agreeing if not case.departure)
    yield f"Of {len(CASES)} set-ups, {len(agreeing)} agree with transformers. These have no caveat:"
    yield ""
    yield from textwrap.wrap(f"{plain}.", 100, break_on_hyphens=False)
    yield from ("", "| `model_type` | Outcome |", "|---|---|")
    for outcome, cases in groupby(sorted(filter(_caveat, CASES), key=_caveat), _caveat):
        yield f"| {_names(cases)} | {outcome} |"


def _caveat(case):
    if case.refusal:
        return f"Refused: {case.refusal}"
    if case.unchecked:
        return f"Unchecked: {case.unchecked}"
    return case.departure and f"Agrees, given that vLLM {case.departure.what}"


def _names(cases):
    return ", ".join(dict.fromkeys(f"`{case.model_type}`" for case in cases))


if __name__ == "__main__":
    PAGE.write_text(with_table(PAGE.read_text()))
