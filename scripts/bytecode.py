"""Compile an environment's bytecode, reusing what the environments beside it have compiled.

uv hard-links each package from its cache, so the lanes hold the very same source files, and one
compiled file is right for all of them. Python checks it against the source, as it checks any other.
"""

import argparse
import compileall
import os
import sys
import sysconfig
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from importlib.util import cache_from_source

# GPU kernels and the packages' own tests: nearly half of all the source, and hardly ever imported.
_NOT_WORTH_COMPILING = {"cudnn", "flashinfer", "nvidia_cutlass_dsl", "tilelang", "tests"}


def sources(packages: str) -> Iterator[str]:
    """The source files worth compiling, as paths relative to `packages`."""
    for folder, subfolders, names in os.walk(packages):
        subfolders[:] = set(subfolders) - _NOT_WORTH_COMPILING
        relative = os.path.relpath(folder, packages)
        yield from (os.path.join(relative, name) for name in names if name.endswith(".py"))


def borrow(source: str, packages: str, lenders: Sequence[str]) -> None:
    """Link the bytecode from the first other environment that has compiled this same file."""
    ours = os.path.join(packages, source)
    for lender in lenders:
        theirs = os.path.join(lender, source)
        # A link that fails only means that the file gets compiled.
        with suppress(OSError):
            if os.path.samefile(ours, theirs):
                compiled = cache_from_source(ours)
                os.makedirs(os.path.dirname(compiled), exist_ok=True)
                os.link(cache_from_source(theirs), compiled)
                return


def compile_source(path: str) -> None:
    # Packages ship templates and samples that are not valid Python, and never import them.
    with warnings.catch_warnings(action="ignore"):
        compileall.compile_file(path, quiet=2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--lazy", action="store_true", help="only reuse; Python compiles the rest on first import"
    )
    lazy = parser.parse_args().lazy
    packages, parent = sysconfig.get_path("purelib"), os.path.dirname(sys.prefix)
    inside = os.path.relpath(packages, sys.prefix)
    neighbours = (os.path.join(parent, name, inside) for name in sorted(os.listdir(parent)))
    lenders = [path for path in neighbours if path != packages and os.path.isdir(path)]
    found = list(sources(packages))
    for source in found:
        borrow(source, packages, lenders)
    if not lazy:
        paths = [os.path.join(packages, source) for source in found]
        with ProcessPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            list(pool.map(compile_source, paths, chunksize=64))


if __name__ == "__main__":
    main()
