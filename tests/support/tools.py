"""Programs that some tests need."""

import os
import shutil
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def require_tool(name):
    """The program's path. Without it the test skips, or fails under REQUIRE_ALL_TOOLS=1."""
    path = shutil.which(name, path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    if path is None:
        give_up = pytest.fail if os.environ.get("REQUIRE_ALL_TOOLS") == "1" else pytest.skip
        give_up(f"{name} is not installed")
    return path
