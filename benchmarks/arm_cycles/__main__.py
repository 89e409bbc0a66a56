"""Cross-compiles the GEMM's inner loops for Arm, and has llvm-mca estimate their cycles.

llvm-mca models a core's pipelines, and takes every load for a hit in the L1 cache.
"""

import argparse
import re
import shutil
import subprocess
from pathlib import Path

_SOURCE = Path(__file__).with_name("loops.cpp")
_COMPILER = "aarch64-linux-gnu-g++"
_ISAS = {
    "neon": "armv8-a",
    "neon_dot": "armv8.2-a+dotprod",
    "neon_bf16": "armv8.2-a+dotprod+i8mm+bf16",
}
_LOOPS = ("bfloat16_one_row", "bfloat16_many_rows", "int8_one_row", "int8_many_rows")
_ITERATIONS, _PER_MULTIPLY_ADDS = 100, 1024


def _run(*command: str | Path, given: str = "") -> str:
    return subprocess.run(
        command, input=given, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def _assembly(isa: str) -> str:
    flags = [
        "-std=c++17",
        "-O3",
        "-ffp-contract=off",
        "-fno-math-errno",
        "-fno-schedule-insns",
        "-w",
    ]
    names = [f"-DISA={isa}", f'-DISA_HEADER="simd/{isa}.h"', f"-I{_SOURCE.parents[2] / 'csrc'}"]
    return _run(_COMPILER, *flags, f"-march={_ISAS[isa]}", *names, "-S", "-o", "-", _SOURCE)


def _longest_loop(assembly: str, function: str) -> str:
    """The most instructions between a label and a conditional branch back to it."""
    body = assembly.partition(f"\n{function}:\n")[2].partition(".cfi_endproc")[0]
    loops = re.findall(r"(?s)(?=\n(\.L\d+):\n(.*?\tb\.?[a-z]{2}\t\1)\n)", body)
    return max((loop for _, loop in loops), key=len)


def _cycles(assembly: str, function: str, mca: str, cpu: str) -> float:
    flags = ["-mtriple=aarch64", f"-mcpu={cpu}", f"-iterations={_ITERATIONS}"]
    report = _run(mca, *flags, given=_longest_loop(assembly, function) + "\n")
    (cycles,) = re.findall(r"Total Cycles: +(\d+)", report)
    (work,) = re.findall(rf"\n{function}_work:\n\t\.word\t(\d+)", assembly)
    return int(cycles) / _ITERATIONS / int(work) * _PER_MULTIPLY_ADDS


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.arm_cycles", description=__doc__)
    parser.add_argument("--mca", default="llvm-mca", help="the program, of LLVM 19 or newer")
    parser.add_argument("--cpu", default="neoverse-v2")
    arguments = parser.parse_args()
    for program in (_COMPILER, arguments.mca):
        if shutil.which(program) is None:
            parser.error(f"{program} is not installed")
    assemblies = [*map(_assembly, _ISAS)]
    print(f"Cycles for {_PER_MULTIPLY_ADDS:,} multiply-adds, as modelled for {arguments.cpu}\n")
    print(f"| Loop | {' | '.join(f'`{isa}`' for isa in _ISAS)} |\n{'|---' * (1 + len(_ISAS))}|")
    for loop in _LOOPS:
        cycles = (_cycles(one, loop, arguments.mca, arguments.cpu) for one in assemblies)
        print(f"| {loop.replace('_', ' ')} | {' | '.join(f'{one:.1f}' for one in cycles)} |")


if __name__ == "__main__":
    main()
