"""Builds a folder that torch_npu takes for an installed CANN, with its `set_env.sh`."""

import re
import subprocess
import sys
import sysconfig
from pathlib import Path

_HERE = Path(__file__).resolve().parent
_PACKAGE = Path(sysconfig.get_path("platlib"), "torch_npu")
_LINKED = re.compile(r" U ((?:acl|Hccl|Msprof|rt[A-Z]|_ZNK?3atb)\w*)")
_LOOKED_UP = re.compile(rb"(?<=\0)(?:acl|Hccl)\w{3,}(?=\0)")
# torch_npu asks whether these exist, and does without. A stub would leave their outputs unset.
_OPTIONAL = {
    "aclGetCannAttribute",
    "aclGetCannAttributeList",
    "aclGetViewShape",
    "aclrtGetDeviceInfo",
    "aclrtGetErrorVerbose",
    "aclrtGetPrimaryCtxState",
    "aclrtMallocHostWithCfg",
    "aclrtMemcpyAsyncWithCondition",
    "aclrtPointerGetAttributes",
    "HcclCommInitClusterInfoConfig",
    "HcclCommInitRootInfoScalable",
    "HcclCreateSubCommConfig",
    "HcclGetRootInfoScalable",
}
# hccl.py computes these. Any other that moves data fails.
_COLLECTIVES = re.compile(
    r"Hccl(GetRootInfo|CommInitRootInfo.*|All.*|Broadcast|Reduce.*|Scatter|Send|Recv|Batch.*)"
)
_EMPTY_LIBRARIES = ("acl_op_compiler", "ge_runner", "graph", "acl_tdt_channel", "atb", "nnopbase")
_PRELUDE = """#include <stdint.h>
int pretend_launch(void);
extern int (*pretend_on_collective)(const char*, uintptr_t*);
"""


def cann_symbols():
    binaries = [*_PACKAGE.glob("lib/*.so"), *_PACKAGE.glob("_C*.so")]
    linked = _LINKED.findall(subprocess.check_output(["nm", "-D", "-u", *binaries], text=True))
    named = _LOOKED_UP.findall((_PACKAGE / "lib" / "libtorch_npu.so").read_bytes())
    return {*linked, *map(bytes.decode, named)} - _OPTIONAL


def stub(name):
    """CANN's calls return 0 for success."""
    if name.startswith(("aclCreate", "aclopCreate")):
        return f"void* {name}(void) {{ static char object[64]; return object; }}"
    if _COLLECTIVES.fullmatch(name):
        return (
            f"int {name}({', '.join(f'uintptr_t {x}' for x in 'abcdefg')}) {{ pretend_launch(); "
            f'return pretend_on_collective("{name}", (uintptr_t[]){{a, b, c, d, e, f, g}}); }}'
        )
    return f"int {name}(void) {{ return 0; }}"


def kernel(name):
    return (
        f"int {name}GetWorkspaceSize(void) {{ return 0; }}\n"
        f"int {name}(void) {{ return pretend_launch(); }}"
    )


def compile_library(folder, name, lines):
    command = ["gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", folder / f"lib{name}.so"]
    if name != "ascendcl":
        command += ["-Wl,--no-as-needed", f"-L{folder}", "-lascendcl"]
    subprocess.run(command, input="\n".join([_PRELUDE, *lines]), text=True, check=True)


def build_libraries(folder):
    runtime = (_HERE / "runtime.c").read_text()
    names = sorted(cann_symbols() - set(re.findall(r"\b(acl\w+)\(", runtime)))
    kernels = {x.removesuffix("GetWorkspaceSize") for x in names if x.startswith("aclnn")}
    others = [stub(name) for name in names if not name.startswith(("aclnn", "Hccl"))]
    compile_library(folder, "ascendcl", [runtime, *others])
    compile_library(folder, "opapi", map(kernel, sorted(kernels)))
    compile_library(folder, "hccl", [stub(name) for name in names if name.startswith("Hccl")])
    for name in _EMPTY_LIBRARIES:
        compile_library(folder, name, [])


def build(folder):
    plugin = folder / "python" / "pretend_cann-0.dist-info"
    for part in (folder / "opp", folder / "runtime", folder / "compiler", plugin):
        part.mkdir(parents=True, exist_ok=True)
    build_libraries(folder)
    (folder / "ascend_toolkit_install.info").write_text("version=9.1.0\n")
    # `import torch` loads the Python half, so it reaches every process that a server starts.
    (plugin / "METADATA").write_text("Metadata-Version: 2.1\nName: pretend-cann\nVersion: 0\n")
    (plugin / "entry_points.txt").write_text(
        "[torch.backends]\npretend_cann = tests.npu.pretend_cann:autoload\n"
    )
    variables = {
        "ASCEND_HOME_PATH": folder,
        "ASCEND_OPP_PATH": folder / "opp",
        "LD_LIBRARY_PATH": folder,
        "PYTHONPATH": f"{plugin.parent}:{_HERE.parents[2]}",
        "TASK_QUEUE_ENABLE": 0,  # a kernel is launched by the thread that calls its op
        "ACL_OP_INIT_MODE": 1,  # CANN's compiler is not started
    }
    lines = [f'export {name}="{value}"\n' for name, value in variables.items()]
    (folder / "set_env.sh").write_text("".join(lines))


if __name__ == "__main__":
    build(Path(sys.argv[1]).resolve())
