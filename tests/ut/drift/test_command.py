"""The command's inputs, outputs and exit statuses."""

import json
import zipfile

import pytest

from backend_plugin.cli.main import main
from backend_plugin.compat.drift.sources import open_candidate

SKELETON = {"vllm/__init__.py": "", "vllm/sampling_params.py": "class SamplingParams: ..."}
METADATA = {"vllm-0.40.0.dist-info/METADATA": "Name: vllm\nVersion: 0.40.0\n"}


def write_tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def write_wheel(path, files):
    with zipfile.ZipFile(path, "w") as wheel:
        for name, content in files.items():
            wheel.writestr(name, content)
    return path


@pytest.mark.slow
def test_a_wheel_with_only_a_notice_passes(installed_vllm, tmp_path, capsys):
    with open_candidate(installed_vllm) as (sources, version):
        files = {file.path: file.content() for file in sources.files.values()}
    field = b"\n    presence_penalty: "
    files["vllm/sampling_params.py"] = files["vllm/sampling_params.py"].replace(
        field, b"\n    novelty: int = 0" + field
    )
    assert main(["drift", str(write_wheel(tmp_path / "vllm.whl", files)), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["version"], report["breaks"]) == (version, False)
    assert "hybrid_state_kinds" in report["gates"]
    assert report["gates"].items() < report["patches"].items()
    (finding,) = report["findings"]
    assert set(finding) == {"file", "line", "kind", "symbol", "detail", "breaks"}
    assert finding["kind"] == "sampling-field"
    assert finding["symbol"] == "vllm.sampling_params:SamplingParams.novelty"


def test_a_break_fails_and_an_assumed_version_is_said(tmp_path, capsys):
    assert main(["drift", str(write_tree(tmp_path, SKELETON))]) == 1
    heading, *lines = capsys.readouterr().out.splitlines()
    assert ".dev0 (assumed" in heading
    assert any(line.endswith("vllm.config:VllmConfig is absent [vanished]") for line in lines)


def test_the_version_can_be_given(tmp_path, capsys):
    main(["drift", str(write_tree(tmp_path, SKELETON | METADATA)), "--vllm-version", "0.33.0"])
    assert capsys.readouterr().out.startswith("vLLM 0.33.0\n")


def test_every_form_of_input_gives_the_same_modules_and_version(tmp_path):
    files = SKELETON | METADATA | {"other/__init__.py": ""}
    site = write_tree(tmp_path / "site", files)
    for path in (site, site / "vllm", write_wheel(tmp_path / "vllm.whl", files)):
        with open_candidate(path) as (sources, version):
            assert (list(sources.files), version) == (["vllm", "vllm.sampling_params"], "0.40.0")


def cut_wheel(root):
    wheel = write_wheel(root / "vllm.whl", SKELETON)
    wheel.write_bytes(wheel.read_bytes()[:-40])
    return wheel


def altered_wheel(root):
    wheel = write_wheel(root / "vllm.whl", SKELETON)
    wheel.write_bytes(wheel.read_bytes().replace(b"class", b"glass"))
    return wheel


BAD_INPUTS = {
    "does not exist": lambda root: root / "absent",
    "holds no vLLM": lambda root: write_tree(root, {"__init__.py": ""}),
    "other.whl holds no vLLM": lambda root: write_wheel(root / "other.whl", {"other/a.py": ""}),
    "is not a readable wheel": cut_wheel,
    "Cannot read vllm/sampling_params.py": altered_wheel,
    "Cannot parse vllm/sampling_params.py": lambda root: write_tree(
        root, SKELETON | {"vllm/sampling_params.py": "class ("}
    ),
    "'soon', is not a version number": lambda root: write_tree(
        root, SKELETON | {"vllm/_version.py": "__version__ = 'soon'"}
    ),
}


@pytest.mark.parametrize("message", BAD_INPUTS)
def test_bad_input_is_named(tmp_path, capsys, message):
    assert main(["drift", str(BAD_INPUTS[message](tmp_path))]) == 2
    output = capsys.readouterr()
    assert message in output.err
    assert not output.out
