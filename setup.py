"""Builds the C++ ops with CMake, and installs patches/ and docs/ inside backend_plugin."""

import os
import shutil
import subprocess
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()
# One folder for editable installs and wheels, so that neither repeats the other's work.
BUILD = ROOT / "build" / "ops"
MOVED_IN = {"backend_plugin.patches": "patches", "backend_plugin.docs": "docs"}


def compiler_cache_variables() -> dict[str, str]:
    """Use ccache if there is one. Relative paths let every copy of the source share its entries."""
    ccache = shutil.which("ccache")
    return {"CMAKE_CXX_COMPILER_LAUNCHER": ccache, "CCACHE_BASEDIR": str(ROOT)} if ccache else {}


class CMakeBuild(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        # The library calls no Python API, so its name carries no interpreter tag.
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extension(self, ext: Extension) -> None:
        # The build is incremental, but CMake's cache names the tools of a build environment that
        # is gone.
        (BUILD / "CMakeCache.txt").unlink(missing_ok=True)
        jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or len(os.sched_getaffinity(0))
        variables = {**compiler_cache_variables(), **os.environ}
        for arguments in (
            ["-G", "Ninja", "-S", ROOT, "-B", BUILD],
            ["--build", BUILD, f"-j{jobs}"],
        ):
            subprocess.run(["cmake", *map(str, arguments)], env=variables, check=True)
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        self.copy_file(str(BUILD / "_ops.so"), str(target))


setup(
    packages=[*find_packages(include=["backend_plugin*"]), *MOVED_IN],
    package_dir={"backend_plugin": "backend_plugin", **MOVED_IN},
    package_data={"backend_plugin": ["py.typed"], "backend_plugin.docs": ["*.md"]},
    ext_modules=[Extension("backend_plugin.devices.cpu._ops", sources=[], py_limited_api=True)],
    cmdclass={"build_ext": CMakeBuild},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
