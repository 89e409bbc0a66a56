"""Loads the C++ ops and selects their instruction set."""

import ctypes
import itertools
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
import torch  # noqa: F401  (the library links against the copy that this loads)
from numpy.typing import NDArray

from backend_plugin.core.errors import PluginError

LIBRARY_PATH = Path(__file__).with_name("_ops.so")


class Extension:
    def __init__(self, path: Path) -> None:
        try:
            self._library = ctypes.CDLL(str(path))
        except OSError as error:
            raise PluginError(
                f"The C++ extension cannot be loaded: {error}. Reinstall vllm-backend-plugin on "
                "this machine, beside torch 2.10 or newer."
            ) from error
        for name in ("isa_name", "selected_isa", "op_name", "replay"):
            getattr(self._library, f"backend_plugin_{name}").restype = ctypes.c_char_p
        for name in ("register_ops", "isa_runs_here", "select_isa", "amx_is_denied"):
            getattr(self._library, f"backend_plugin_{name}").restype = ctypes.c_bool
        if not self._library.backend_plugin_register_ops():
            raise PluginError(
                "torch refused to register torch.ops.backend_plugin. "
                "Remove any second copy of vllm-backend-plugin from this environment."
            )
        self.op_numbers = {name: number for number, name in enumerate(self._list("op_name"))}

    def built_isas(self) -> list[str]:
        """The instruction sets in this build, best first."""
        return self._list("isa_name")

    def runnable_isas(self) -> list[str]:
        runs_here = self._library.backend_plugin_isa_runs_here
        return [name for name in self.built_isas() if runs_here(name.encode())]

    def selected_isa(self) -> str:
        return self._library.backend_plugin_selected_isa().decode()

    def amx_is_denied(self) -> bool:
        return self._library.backend_plugin_amx_is_denied()

    def select_isa(self, name: str) -> None:
        """Use these kernels in the whole process."""
        spelling = name.lower().replace("-", "_")
        if not self._library.backend_plugin_select_isa(spelling.encode()):
            known = spelling in self.built_isas()
            cause = "this CPU lacks it" if known else "this build has no such instruction set"
            raise PluginError(
                f"BACKEND_PLUGIN_ISA={name} cannot be used: {cause}. Unset it, or use one of: "
                f"{', '.join(self.runnable_isas())}."
            )

    def replay_function(self, words: NDArray[np.int64]) -> Callable[[], None]:
        """Return a function that replays the calls in `words`, and raises as the ops do."""
        replay = self._library.backend_plugin_replay
        address, count = words.ctypes.data_as(ctypes.c_void_p), ctypes.c_int64(len(words))

        def make_calls() -> None:
            if error := replay(address, count):
                raise ValueError(error.decode())

        return make_calls

    def _list(self, function: str) -> list[str]:
        names = map(getattr(self._library, f"backend_plugin_{function}"), itertools.count())
        return [name.decode() for name in itertools.takewhile(bool, names)]


@cache
def load_extension() -> Extension:
    return Extension(LIBRARY_PATH)
