import logging
import os

import pytest
from hypothesis import HealthCheck, settings

os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", VLLM_NO_USAGE_STATS="1")
# Tests run side by side, and a thread that spins while it waits would take another's core.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# Otherwise a machine with a GPU would test vLLM's own platform.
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


@pytest.fixture
def plugin_warnings():
    """The messages that the plugin warns of during the test."""
    from backend_plugin.core.log import logger, warn_once

    messages, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    warn_once.cache_clear()
    logger.addHandler(handler)
    yield messages
    logger.removeHandler(handler)
