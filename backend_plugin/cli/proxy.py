"""`backend-plugin proxy`: the flags of the proxy for disaggregated serving, and its start."""

import argparse
import asyncio
import logging
from dataclasses import fields

from backend_plugin.core.log import logger
from backend_plugin.proxy.options import ProxyOptions
from backend_plugin.proxy.server import serve_until_stopped
from backend_plugin.settings import Variables

_OPTIONS = (
    ("--host", "127.0.0.1", "HOST", "the address to listen on"),
    ("--port", 8000, "PORT", "the port to listen on"),
    ("--max-body-bytes", 32 * 2**20, "BYTES", "the largest request body"),
    ("--request-timeout", 3600.0, "SECONDS", "the wait for an answer, or a stream's next event"),
    ("--client-timeout", 120.0, "SECONDS", "the wait for a client to send or to read"),
    ("--health-interval", 2.0, "SECONDS", "the pause between an instance's health checks"),
    ("--health-timeout", 5.0, "SECONDS", "the wait for a connection, or a health check's request"),
    ("--shutdown-timeout", 30.0, "SECONDS", "the wait for running requests after SIGTERM"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for flag, role in (("--prefill", "kv_producer"), ("--decode", "kv_consumer")):
        parser.add_argument(
            flag,
            action="append",
            required=True,
            metavar="URL",
            help=f"a vLLM server whose kv_role is {role}; repeat it for more",
        )
    for flag, default, metavar, meaning in _OPTIONS:
        parser.add_argument(
            flag,
            type=type(default),
            default=default,
            metavar=metavar,
            help=f"{meaning} (default: {default})",
        )


def run(arguments: argparse.Namespace) -> int:
    names = {field.name for field in fields(ProxyOptions)}
    options = ProxyOptions(**{k: v for k, v in vars(arguments).items() if k in names})
    logging.basicConfig(level=logging.INFO, format="%(levelname)s %(asctime)s [proxy] %(message)s")
    # A misspelt BACKEND_PLUGIN_TRANSFER_TOKEN would otherwise go unnoticed.
    for name in Variables.misspelt():
        logger.warning("%s is not a variable of vllm-backend-plugin, and has no effect.", name)
    asyncio.run(serve_until_stopped(options, Variables.read().transfer_token))
    return 0
