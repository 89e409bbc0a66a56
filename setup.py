"""Builds the C++ ops with CMake, and installs patches/ as backend_plugin.patches."""

import os
import subprocess
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()


class CMakeBuild(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        # The library calls no Python API, so its name carries no interpreter tag.
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extension(self, ext: Extension) -> None:
        build = Path(self.build_temp).resolve()
        jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or len(os.sched_getaffinity(0))
        # An earlier build's cache names tools in a build environment that is gone.
        subprocess.run(["cmake", "--fresh", "-G", "Ninja", "-S", ROOT, "-B", build], check=True)
        subprocess.run(["cmake", "--build", build, f"-j{jobs}"], check=True)
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        self.copy_file(str(build / "_ops.so"), str(target))


setup(
    packages=[*find_packages(include=["backend_plugin*"]), "backend_plugin.patches"],
    package_dir={"backend_plugin": "backend_plugin", "backend_plugin.patches": "patches"},
    package_data={"backend_plugin": ["py.typed"]},
    ext_modules=[Extension("backend_plugin.devices.cpu._ops", sources=[], py_limited_api=True)],
    cmdclass={"build_ext": CMakeBuild},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
