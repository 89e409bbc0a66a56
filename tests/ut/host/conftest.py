import pytest
from vllm.plugins import load_general_plugins


@pytest.fixture(autouse=True, scope="session")
def _activated():
    load_general_plugins()
