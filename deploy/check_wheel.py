"""Loads the installed wheel's C++ ops beside torch, without vLLM."""

import sys

import torch

from backend_plugin.devices.cpu.extension import LIBRARY_PATH, Extension


def main() -> None:
    extension = Extension(LIBRARY_PATH)
    missing = [name for name in extension.op_numbers if not hasattr(torch.ops.backend_plugin, name)]
    if missing or not extension.op_numbers:
        sys.exit(f"{LIBRARY_PATH} has not registered its ops with torch: {missing}")
    print(f"{LIBRARY_PATH}: {len(extension.op_numbers)} ops, on {extension.selected_isa()}")


if __name__ == "__main__":
    main()
