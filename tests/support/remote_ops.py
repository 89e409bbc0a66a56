"""Builds the programs in tests/native, and calls their ops as if they were torch's."""

import struct
import subprocess
from functools import partial
from types import SimpleNamespace

import torch
from filelock import FileLock

from tests.support.tools import ROOT, require_tool

_DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.int32, torch.int64, torch.int8]
# For each instruction set, a CPU of qemu's that traps the instructions of the better ones.
ARM_CPUS = {"neon": "cortex-a72", "neon_dot": "neoverse-n1", "neon_bf16": "max"}
_SANITIZE = "-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
_BUILDS = {
    "sanitized": ["-DCMAKE_BUILD_TYPE=None", f"-DCMAKE_CXX_FLAGS={_SANITIZE}"],
    "plain": ["-DCMAKE_BUILD_TYPE=None", "-DCMAKE_CXX_FLAGS=-O1"],
    "aarch64": [
        "-DCMAKE_BUILD_TYPE=None",
        "-DCMAKE_CXX_FLAGS=-O2",
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
        "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
        "-DCMAKE_EXE_LINKER_FLAGS=-static",
    ],
}


def build_runner(build, target):
    """Builds are kept under build/, so a second run compiles only what changed."""
    cmake, directory = require_tool("cmake"), ROOT / "build" / f"tests-{build}"
    ninja = ["-G", "Ninja", f"-DCMAKE_MAKE_PROGRAM={require_tool('ninja')}"]
    directory.mkdir(parents=True, exist_ok=True)
    with FileLock(directory / "lock"):  # test processes share the build
        for arguments in (
            ["-S", ROOT / "tests/native", "-B", directory, *ninja, *_BUILDS[build]],
            ["--build", directory, "--target", target],
        ):
            done = subprocess.run([cmake, *arguments], capture_output=True, text=True)
            assert done.returncode == 0, done.stdout + done.stderr
    return directory / target


class RemoteLibrary:
    """Has the face of torch.ops.backend_plugin, whose schemas it reads."""

    def __init__(self, command):
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def __getattr__(self, name):
        return SimpleNamespace(default=partial(self._call, name))

    def close(self):
        self._process.communicate()
        assert self._process.returncode == 0, "the op runner failed; see its standard error"

    def _call(self, name, *arguments):
        storages, encoded = {}, []
        schema = getattr(torch.ops.backend_plugin, name).default._schema
        arguments += tuple(
            left_out.default_value for left_out in schema.arguments[len(arguments) :]
        )
        for parameter, value in zip(schema.arguments, arguments, strict=True):
            if isinstance(parameter.type, torch.OptionalType):
                encoded.append(_integers(value is not None))
            if isinstance(value, torch.Tensor):
                encoded.append(_encode_tensor(value, storages))
            elif isinstance(parameter.type, torch.FloatType):
                encoded.append(struct.pack("d", value))
            elif value is not None:
                encoded.append(_integers(value))

        header = [_sized(name.encode()), _integers(torch.get_num_threads(), len(storages))]
        contents = [_sized(storage.tobytes()) for storage in storages.values()]
        self._process.stdin.write(b"".join([*header, *contents, *encoded]))
        self._process.stdin.flush()
        error = self._receive()
        for storage in storages.values():
            memoryview(storage)[:] = self._receive()
        if error:
            raise ValueError(error.decode())

    def _receive(self):
        size = self._process.stdout.read(8)
        assert size, "the op runner died; see its standard error"
        return self._process.stdout.read(*struct.unpack("q", size))


def _encode_tensor(tensor, storages):
    storage = tensor.untyped_storage()
    key = storage.data_ptr()
    storages.setdefault(key, torch.empty(0, dtype=torch.uint8).set_(storage).numpy())
    dtype = _DTYPES.index(tensor.dtype) if tensor.dtype in _DTYPES else len(_DTYPES)
    offset = tensor.storage_offset() * tensor.element_size()
    shape = (tensor.dim(), *tensor.shape, tensor.dim(), *tensor.stride())
    return _integers(list(storages).index(key), offset, dtype, *shape)


def _integers(*values):
    return struct.pack(f"{len(values)}q", *values)


def _sized(data):
    return _integers(len(data)) + data
