"""Programs that some tests need."""

import os
import shutil
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def lack(reason):
    """Skip the test for something that the system lacks, or fail it under REQUIRE_ALL_TOOLS=1."""
    (pytest.fail if os.environ.get("REQUIRE_ALL_TOOLS") == "1" else pytest.skip)(reason)


def require_tool(name):
    """The program's path."""
    path = shutil.which(name, path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    if path is None:
        lack(f"{name} is not installed")
    return path
