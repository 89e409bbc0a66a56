"""The images install the plugin by the commands that CI runs."""

import re

import pytest

from tests.support.tools import ROOT


def instructions(device, keyword):
    text = (ROOT / f"deploy/{device}.Dockerfile").read_text().replace("\\\n", "")
    return re.findall(rf"(?m)^{keyword} (.*)", text)


def commands(device):
    return [[part.strip() for part in run.split("&&")] for run in instructions(device, "RUN")]


@pytest.mark.parametrize("device", ["ascend", "gaudi"])
def test_an_accelerators_image_ends_with_the_commands_of_its_page(device):
    page = (ROOT / f"docs/{device}.md").read_text()
    block = re.search(r"(?ms)^## Install\n.*?^```bash\n(.*?)^```", page)[1]
    assert commands(device)[-1] == block.splitlines()


def test_the_ascend_image_has_the_torch_npu_that_is_tested():
    tested = re.search(r"torch-npu==\S+", (ROOT / "tests/accelerators.mk").read_text())[0]
    assert tested in re.split(r'[ "]', " ".join(instructions("ascend", "ARG")))


def test_the_cpu_image_holds_what_make_installs_and_does_not_run_as_root():
    (install,) = [each for run in commands("cpu") for each in run if each.startswith("make ")]
    prefix = re.match(r"make install PREFIX=(\S+)", install)[1]
    assert f"--from=build {prefix} {prefix}" in instructions("cpu", "COPY")
    # Kubernetes can enforce runAsNonRoot only for a number.
    assert int(instructions("cpu", "USER")[-1].partition(":")[0]) > 0
