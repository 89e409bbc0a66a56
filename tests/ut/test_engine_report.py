"""The benchmark's arithmetic, which no run of it would show to be wrong."""

import json

from benchmarks.engines.report import Comparison, write_report
from benchmarks.engines.work import Work


def test_a_speed_counts_the_tokens_that_its_work_is_named_for():
    assert Work(1, 4096, 65).speed(first_token=10, last_token=12) == 32
    assert Work(1, 2048, 1).speed(first_token=4, last_token=4) == 512
    assert Work(16, 256, 64).speed(first_token=3, last_token=8) == 128


def test_ratios_pair_the_rounds_and_targets_have_a_direction(tmp_path):
    faster = Comparison("Decode", "tok/s", [10, 40, 30], "peer", [10, 20, 25], 1.25)
    sooner = Comparison("Start", "s", [9], "peer", [10], 1, less_is_better=True)
    *_, first, second = write_report(tmp_path, {"threads": 2}, [faster, sooner]).splitlines()
    assert first == "| Decode | 30 tok/s | peer | 20 | 1.20 (1.00–2.00) | ≥ 1.25, **missed** |"
    assert second.endswith("| 0.900 | ≤ 1, met |")
    stored = json.loads((tmp_path / "engines.json").read_text())
    assert [row["ratio"] for row in stored["comparisons"]] == [1.2, 0.9]
