"""Builds libraries that define CANN's symbols and do nothing, so that torch_npu can be imported."""

import re
import subprocess
import sys
import sysconfig
from pathlib import Path

_CANN_SYMBOL = re.compile(r" U ((?:acl|Hccl|Msprof|rt[A-Z]|_ZNK?3atb)\w*)")
_STRINGS = {"aclrtGetSocName": "Ascend910B3", "aclGetRecentErrMsg": "CANN is a placeholder."}
_EMPTY_LIBRARIES = ("hccl", "acl_op_compiler", "ge_runner", "graph", "acl_tdt_channel", "atb")


def undefined_symbols():
    package = Path(sysconfig.get_path("platlib"), "torch_npu")
    binaries = [*package.glob("lib/*.so"), *package.glob("_C*.so")]
    listing = subprocess.check_output(["nm", "-D", "-u", *binaries], text=True)
    return set(_CANN_SYMBOL.findall(listing))


def compile_library(path, source):
    command = ["gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)


def build(folder):
    for part in ("opp", "runtime", "compiler"):  # torch_npu checks that they exist
        (folder / part).mkdir(parents=True, exist_ok=True)
    # CANN's calls return 0 for success, so each of these fails.
    lines = [f"int {name}(void) {{ return 1; }}" for name in undefined_symbols() - set(_STRINGS)]
    lines += [f'const char* {name}(void) {{ return "{text}"; }}' for name, text in _STRINGS.items()]
    compile_library(folder / "libascendcl.so", "\n".join(sorted(lines)))
    for name in _EMPTY_LIBRARIES:
        compile_library(folder / f"lib{name}.so", "")
    # torch_npu reads CANN's version from such a file under ASCEND_HOME_PATH.
    (folder / "ascend_toolkit_install.info").write_text("version=8.3.RC1\n")


if __name__ == "__main__":
    build(Path(sys.argv[1]))
