"""A pytest plugin that leaves out the quick tests, so that .ci/run does not run them twice."""

import pytest

from scripts.pytest_quick import keep_only


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    keep_only(config, items, quick=False)
