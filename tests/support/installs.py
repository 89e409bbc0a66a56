"""Environments into which a test installs the plugin, as a user would."""

import os
import subprocess
import sysconfig
import venv
from pathlib import Path


def run(*command, cwd, check=True, **variables):
    hidden = ("PYTHONPATH", "BACKEND_PLUGIN_ISA")
    # GIT_DIR and its kin, which a hook sets, would aim our git commands at the checkout.
    inherited = {k: v for k, v in os.environ.items() if k not in hidden and k[:4] != "GIT_"}
    result = subprocess.run(
        command, cwd=cwd, env=inherited | variables, capture_output=True, text=True
    )
    if check:
        assert result.returncode == 0, f"{command}\n{result.stdout}\n{result.stderr}"
    return result


class Environment:
    """A new environment that links to every package of the running one, except the plugin."""

    def __init__(self, path):
        self.path, self.python = path, path / "bin/python"
        venv.create(path, symlinks=True)
        (packages,) = path.glob("lib/python*/site-packages")
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            if "backend_plugin" not in entry.name:
                (packages / entry.name).symlink_to(entry)
        absent = run(self.python, "-c", "import backend_plugin", cwd=path, check=False)
        assert "ModuleNotFoundError" in absent.stderr

    def install(self, requirement, cwd=None):
        pip = [self.python, "-m", "pip"]
        run(*pip, "install", "--no-deps", requirement, cwd=cwd or self.path)
        return self

    def vllm(self):
        """The linked packages bring no commands, so this writes vLLM's."""
        program = self.path / "bin/vllm"
        command = Path(sysconfig.get_path("scripts"), "vllm").read_text().partition("\n")[2]
        program.write_text(f"#!{self.python}\n{command}")
        program.chmod(0o755)
        return program
