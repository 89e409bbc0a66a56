"""Runs the commands under a page's "Install" heading, word for word, in this Python's environment.

Usage: follow_install.py PAGE VLLM_RELEASE. It fails if the commands have changed the vendor's
torch, or have brought a package for CUDA.
"""

import os
import re
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

_FIRST_BLOCK = re.compile(r"^## Install\n.*?^```bash\n(.*?)^```", re.DOTALL | re.MULTILINE)
_VENDORS_OWN = re.compile(r"torch([-_]npu|audio|vision)?|triton|(nvidia|cuda)[-_].*")


def vendor_packages() -> dict[str, str]:
    found = {package.name.lower(): package.version for package in metadata.distributions()}
    return {name: version for name, version in found.items() if _VENDORS_OWN.fullmatch(name)}


def main(page: str, release: str) -> None:
    if (block := _FIRST_BLOCK.search(Path(page).read_text(encoding="utf-8"))) is None:
        sys.exit(f"{page} has no commands under its Install heading.")
    before = vendor_packages()
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as constraint:
        # The commands take the newest vLLM, which would change under the tests.
        print(f"vllm=={release}", file=constraint, flush=True)
        variables = {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "UV_CONSTRAINT": constraint.name,
        }
        subprocess.run(["bash", "-euc", block[1]], env=os.environ | variables, check=True)
    if changed := dict(vendor_packages().items() ^ before.items()):
        sys.exit(f"The commands in {page} have added or replaced {', '.join(sorted(changed))}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
