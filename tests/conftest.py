import logging
import os
import sys

import pytest
from hypothesis import HealthCheck, settings

os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", VLLM_NO_USAGE_STATS="1")
# On a machine with an accelerator, a user too has to ask for the CPU.
if any(map(os.path.exists, ["/dev/nvidiactl", "/dev/kfd", "/dev/davinci_manager", "/dev/accel"])):
    os.environ.setdefault("BACKEND_PLUGIN_DEVICE", "cpu")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=30,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="module")
def threads_for_the_tests_own_arithmetic(request):
    """Tests compute on one thread, as they run side by side. Tests of the ops get two.

    An engine still chooses its own threads as it starts, as it does for a user.
    """
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(2 if request.path.parent.name in ("ops", "conformance") else 1)


@pytest.fixture(autouse=True, scope="module")
def forget_the_variables_that_vllm_sets():
    """It sets some for certain models, and a later test's server would take them for a user's."""
    before = set(os.environ)
    yield
    for name in os.environ.keys() - before:
        if name.startswith("VLLM_"):
            del os.environ[name]


@pytest.fixture
def plugin_warnings():
    """The messages that the plugin warns of during the test."""
    from backend_plugin.core.log import logger, warn_once

    messages = []

    def note(record):
        if record.levelno >= logging.WARNING:
            messages.append(record.getMessage())
        return True

    warn_once.cache_clear()
    # A handler would be dropped when a process's first engine configures logging. A filter stays.
    logger.addFilter(note)
    yield messages
    logger.removeFilter(note)
