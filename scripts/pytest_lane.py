"""A pytest plugin that checks what a lane is about to test, and selects its tests."""

import sysconfig
from collections import Counter
from collections.abc import Collection
from importlib import metadata, util
from pathlib import Path, PurePath

import pytest

from scripts.lanes import Lanes

# These depend on the version of torch, but not on that of vLLM.
_SAME_FOR_ONE_TORCH = ("tests/ut/conformance", "tests/ut/core", "tests/ut/ops", "tests/ut/runner")
_SAME_ON_EVERY_RELEASE = (
    "tests/ut/cli/test_broken_stack.py",
    "tests/ut/cli/test_missing_stacks.py",
    "tests/ut/drift/test_command.py",
    "tests/ut/drift/test_conventions.py",
    "tests/ut/proxy",
    "tests/ut/system",
    "tests/ut/test_lanes.py",
    "tests/ut/test_links.py",
    "tests/ut/test_namespaces.py",
    "tests/ut/test_quick.py",
    "tests/ut/test_workflows.py",
    "tests/ut/transfer",
)
# Each `version_sensitive` case starts an engine, so a quick run takes every third one of a file.
_CASES_PER_QUICK_CASE = 3


def runs(
    lane: str, path: PurePath, marks: Collection[str], *, quick: bool, wheel: bool, case: int = 0
) -> bool:
    """Whether a lane runs a test. `path` is relative to the repository.

    `case` is the number of `version_sensitive` cases before this one in its file.
    """
    lanes = Lanes.read()
    if "packaging" in marks and wheel:
        return False  # it builds the source tree, which a wheel's run leaves out
    if "cross_release" in marks:
        return lane == lanes.releases[0]
    if lane == lanes.releases[-1]:
        return True
    if "native" in marks or "packaging" in marks:
        return False
    if not quick:
        return True
    if path.is_relative_to("tests/e2e"):
        is_sampled = "version_sensitive" in marks and case % _CASES_PER_QUICK_CASE == 0
        return "smoke" in marks or (is_sampled and lane == lanes.releases[0])
    if "slow" in marks or any(map(path.is_relative_to, _SAME_ON_EVERY_RELEASE)):
        return False
    return lane in lanes.one_per_torch or not any(map(path.is_relative_to, _SAME_FOR_ONE_TORCH))


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--lane", help="a vLLM release, main or verified")
    parser.addoption("--lane-quick", action="store_true", help="run less on older releases")
    parser.addoption("--lane-wheel", action="store_true", help="expect an installed wheel")


def pytest_report_header(config: pytest.Config) -> str:
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("vllm", "torch"))
    return f"lane {config.getoption('lane')}: {versions}, plugin from {_plugin_parent()}"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    lane, quick, wheel = map(config.getoption, ("lane", "lane_quick", "lane_wheel"))
    # After collection, so that this sees whatever a conftest or a test module did to sys.path.
    _check_plugin(Path(sysconfig.get_path("platlib")) if wheel else config.rootpath)
    _check_versions(lane)
    kept: list[pytest.Item] = []
    dropped: list[pytest.Item] = []
    cases = Counter[PurePath]()
    for item in items:
        path = item.path.relative_to(config.rootpath)
        marks = {mark.name for mark in item.iter_markers()}
        is_kept = runs(lane, path, marks, quick=quick, wheel=wheel, case=cases[path])
        cases[path] += "version_sensitive" in marks
        (kept if is_kept else dropped).append(item)
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept


def _plugin_parent() -> Path:
    spec = util.find_spec("backend_plugin")
    if spec is None or spec.origin is None:
        raise pytest.UsageError("backend_plugin is not installed in this environment.")
    return Path(spec.origin).resolve().parents[1]


def _check_plugin(expected: Path) -> None:
    if (actual := _plugin_parent()) != expected.resolve():
        raise pytest.UsageError(
            f"backend_plugin comes from {actual}, not from {expected}. Check PYTHONPATH."
        )


def _check_versions(lane: str) -> None:
    if torch := Lanes.read().torch_by_release.get(lane):
        for name, pinned in (("vllm", lane), ("torch", torch)):
            installed = metadata.version(name)
            if not f"{installed.partition('+')[0]}.".startswith(f"{pinned}."):
                raise pytest.UsageError(
                    f"Lane {lane} has {name} {installed}, but .github/lanes.json says {pinned}."
                )
