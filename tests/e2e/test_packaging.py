"""Every way to install the plugin gives one that works, seen from outside the checkout.

Each route runs pip's real, isolated build. The wheel and `pip install .` share one compilation;
the sdist and the git URL compile again, unless ccache is installed.
"""

import json
import os
import platform
import shutil
import sys
import zipfile
from pathlib import Path

import httpx
import pytest

from tests.support.hub import SMOLLM, downloaded
from tests.support.installs import Environment, run
from tests.support.server import serve
from tests.support.tools import ROOT, require_tool

pytestmark = pytest.mark.packaging

CALL_AN_OP = """
import json, pkgutil, torch
import backend_plugin.patches as patches
from backend_plugin.devices.cpu import device as module, extension

device = module.CpuDevice()
x = torch.arange(-150.0, 150.0).view(3, 100)
torch.testing.assert_close(device.ops.rms_norm(x, None, 1e-6), torch.rms_norm(x, [100], eps=1e-6))
print(json.dumps({
    "files": [module.__file__, patches.__file__, str(extension.LIBRARY_PATH)],
    "patches": [found.name for found in pkgutil.iter_modules(patches.__path__)],
    "isa": device.describe()["instruction_set"],
}))
"""


class Installed(Environment):
    def call_an_op(self, *emulator, **options):
        return run(*emulator, self.python, "-c", CALL_AN_OP, cwd=self.path, **options)

    def assert_plugin_works(self):
        seen = json.loads(self.call_an_op().stdout.splitlines()[-1])
        patches = sorted(path.stem for path in (ROOT / "patches").glob("[!_]*.py"))
        assert all(Path(file).resolve().is_relative_to(self.path) for file in seen["files"])
        assert sorted(seen["patches"]) == patches

        doctor = run(self.path / "bin/backend-plugin", "doctor", "--json", cwd=self.path)
        report = json.loads(doctor.stdout)
        assert report["problems"] == []
        assert report["device"]["instruction_set"] == seen["isa"]
        assert len(report["patches"]) >= len(patches) > 0

        page = run(self.path / "bin/backend-plugin", "docs", "models", cwd=self.path)
        assert page.stdout == (ROOT / "docs/models.md").read_text()
        with serve(downloaded(SMOLLM), log=self.path / "log", program=self.vllm()) as server:
            body = {"prompt": "The capital of France is", "max_tokens": 2, "temperature": 0}
            answer = httpx.post(f"{server.url}/v1/completions", json=body, timeout=60)
        assert "Paris" in answer.json()["choices"][0]["text"]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository that holds the working tree, uncommitted changes included."""
    git, copy = require_tool("git"), tmp_path_factory.mktemp("source")
    listed = run(git, "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.stdout.split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "--all"], [*identity, "commit", "-m", "Snapshot"]):
        run(git, *arguments, cwd=copy, GIT_CONFIG_GLOBAL=os.devnull)
    return copy


@pytest.fixture(scope="module")
def dist(source, tmp_path_factory):
    """The sdist and the wheel, built as `make wheel` builds them."""
    out = tmp_path_factory.mktemp("dist")
    build = [require_tool("uv"), "build", "--python", sys.executable, "--out-dir", out]
    run(*build, "--sdist", "--wheel", cwd=source)
    return out


@pytest.fixture(scope="module")
def wheel(dist):
    (path,) = dist.glob("*.whl")
    return path


@pytest.fixture(scope="module")
def with_wheel(wheel, tmp_path_factory):
    return Installed(tmp_path_factory.mktemp("wheel")).install(wheel)


@pytest.fixture
def haswell():
    """Has AVX2, and no AVX-512."""
    if platform.machine() != "x86_64":
        pytest.skip("the wheel and this Python are not built for x86-64")
    return [require_tool("qemu-x86_64"), "-cpu", "Haswell"]


def test_wheel(with_wheel):
    with_wheel.assert_plugin_works()


def test_wheel_holds_the_package_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    modules = {str(path.relative_to(ROOT)) for path in ROOT.glob("backend_plugin/**/*.py")}
    modules |= {f"backend_plugin/{path.relative_to(ROOT)}" for path in ROOT.glob("patches/**/*.py")}
    assert {name for name in names if name.endswith(".py")} == modules
    assert {name for name in names if ".so" in name} == {"backend_plugin/devices/cpu/_ops.so"}
    assert "backend_plugin/py.typed" in names
    assert "-abi3-" in wheel.name


@pytest.mark.exhaustive
def test_pip_install_from_a_folder(source, tmp_path):
    Installed(tmp_path).install(".", cwd=source).assert_plugin_works()


@pytest.mark.exhaustive
def test_sdist(dist, tmp_path):
    (sdist,) = dist.glob("*.tar.gz")
    Installed(tmp_path).install(sdist).assert_plugin_works()


@pytest.mark.exhaustive
def test_git_url(source, tmp_path):
    Installed(tmp_path).install(f"git+{source.as_uri()}").assert_plugin_works()


@pytest.mark.exhaustive
def test_wheel_selects_avx2_on_a_cpu_without_avx512(with_wheel, haswell):
    seen = json.loads(with_wheel.call_an_op(*haswell).stdout.splitlines()[-1])
    assert seen["isa"] == "avx2"


@pytest.mark.exhaustive
def test_forcing_avx512_on_a_cpu_without_it_says_why(with_wheel, haswell):
    result = with_wheel.call_an_op(*haswell, check=False, BACKEND_PLUGIN_ISA="avx512")
    assert result.returncode == 1, "an illegal instruction would end it with a signal"
    assert "BACKEND_PLUGIN_ISA=avx512 cannot be used: this CPU lacks it" in result.stderr
    assert "avx2, portable" in result.stderr
