"""Compile the bytecode of the modules that a server imports, by importing them.

A container that cannot write its packages would otherwise compile them at every start. Compiling
every installed module would add hundreds of megabytes, most of it for code that never runs.
"""

import importlib
import os
import pkgutil
import sys

_MODULES = (
    "vllm.entrypoints.cli.benchmark.main",
    "vllm.entrypoints.cli.main",
    "vllm.entrypoints.cli.openai",
    "vllm.entrypoints.cli.run_batch",
    "vllm.entrypoints.cli.serve",
    "vllm.model_executor.models.llama",
    "vllm.v1.engine.async_llm",
    "vllm.v1.engine.core",
    "xgrammar",
)


def main() -> None:
    sys.dont_write_bytecode = False
    # The machine that builds an image may have another device than the one that runs it.
    os.environ.update(BACKEND_PLUGIN_DEVICE="cpu", VLLM_LOGGING_LEVEL="ERROR")
    importlib.import_module("backend_plugin").activate()
    host = importlib.import_module("backend_plugin.host")
    ours = [module.name for module in pkgutil.iter_modules(host.__path__, f"{host.__name__}.")]
    for name in (*_MODULES, *ours):
        importlib.import_module(name)


if __name__ == "__main__":
    main()
