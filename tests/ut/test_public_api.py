"""docs/public-api.md lists all that has been released, and all that it lists exists."""

import re
from dataclasses import fields
from importlib import import_module

import pytest

from backend_plugin.cli.main import main
from backend_plugin.settings import Options, Variables
from tests.support.tools import ROOT

PAGE = (ROOT / "docs/public-api.md").read_text()
LISTED = {
    module: re.findall(r"`(\w+)`", names)
    for module, names in re.findall(r"(?m)^\| `(backend_plugin[\w.]*)` \| (.*) \|$", PAGE)
}
# The names in version 0.1.0, by module under backend_plugin. Never remove one.
RELEASED = {
    "": "select_platform activate",
    "cli.main": "main",
    "core.device": "Device Capabilities Replayer",
    "core.ops": "Ops Activation AttentionOptions Experts ExpertActivation Decay",
    "core.plan": "StepPlan GroupPlan StatePlan Phase NO_SLOT",
    "core.integers": "IntegerWeight",
    "core.memory": "Memory",
    "core.patch": "Patch Replacement",
    "core.errors": "PluginError",
    "core.gates": "Component",
    "devices.catalog": "DeviceEntry DEVICES",
    "devices.reference.device": "ReferenceDevice",
    "devices.reference.ops": "ReferenceOps",
    "devices.cpu.device": "CpuDevice",
    "runner.padding": "PaddedStep",
    "host.platform": "PluginPlatform",
    "host.worker": "PluginWorker",
    "host.model_runner": "PluginModelRunner",
    "host.padded_runner": "PaddedModelRunner",
    "host.attention": "PluginAttentionBackend",
    "host.connector.connector": "MooncakeLayerwiseConnector",
    "host.probes": "call_with_accepted find_symbol has_parameter has_symbol",
    "host.versions": "VLLM is_open version_is",
    "host.patching": "patch_is_active",
}


def names_in_row(title):
    (row,) = re.findall(rf"(?m)^\| \[{title}\].*? \| (.*) \|$", PAGE)
    return set(re.findall(r"`(\w+)`", row))


@pytest.mark.parametrize("module", LISTED)
def test_each_listed_name_imports(module):
    imported = import_module(module)
    assert [name for name in LISTED[module] if not hasattr(imported, name)] == []


def test_each_released_name_is_listed():
    unlisted = [
        f"{module}.{name}"
        for module, names in RELEASED.items()
        for name in names.split()
        if name not in LISTED.get(f"backend_plugin.{module}".rstrip("."), ())
    ]
    assert unlisted == []


def test_the_listed_settings_are_those_that_exist_and_each_is_documented():
    variables = {f"BACKEND_PLUGIN_{field.name.upper()}" for field in fields(Variables)}
    options = {field.name for field in fields(Options)}
    assert (names_in_row("Variables"), names_in_row("Options")) == (variables, options)
    rows = re.findall(r"(?m)^\| `(\w+)` \|", (ROOT / "docs/configuration.md").read_text())
    assert variables | options <= set(rows)


def test_the_listed_commands_are_those_that_exist(capsys):
    with pytest.raises(SystemExit):
        main(["--help"])
    commands = re.findall(r"\{([\w,]+)\}", capsys.readouterr().out)[0].split(",")
    assert sorted(re.findall(r"(?m)^\| `backend-plugin (\w+)`", PAGE)) == sorted(commands)


def test_a_patch_takes_its_released_arguments_in_their_released_order():
    from backend_plugin.core.patch import Patch, Replacement
    from backend_plugin.host.versions import VLLM

    gate, obsolete = VLLM.at_least("0.31"), VLLM.at_least("0.40")
    replacement = Replacement("vllm.a:b", ("self",), str)
    assert replacement == Replacement(target="vllm.a:b", parameters=("self",), wrap=str)
    assert Patch("a", "why", "link", gate, obsolete, (replacement,)) == Patch(
        name="a",
        reason="why",
        upstream="link",
        gate=gate,
        obsolete_when=obsolete,
        replacements=(replacement,),
    )
