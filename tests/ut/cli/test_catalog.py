"""Devices that other packages register."""

import sys

import pytest

import backend_plugin
from backend_plugin.core.errors import PluginError
from backend_plugin.devices.catalog import ENTRY_POINT_GROUP, choose_device
from tests.support.distributions import install

REFERENCE = "backend_plugin.devices.reference.platform.ReferencePlatform"
HEADER = "from backend_plugin.devices.catalog import DeviceEntry\n"


def entry(name, detect="True", platform=REFERENCE):
    return f"{HEADER}ENTRY = DeviceEntry({name!r}, {platform!r}, lambda: {detect})"


@pytest.fixture
def register(tmp_path, monkeypatch):
    monkeypatch.delenv("BACKEND_PLUGIN_DEVICE", raising=False)
    modules = []

    def register(package, name, source):
        points = {ENTRY_POINT_GROUP: {name: f"{package}:ENTRY"}}
        install(tmp_path / package, package, points, {f"{package}.py": source})
        monkeypatch.syspath_prepend(tmp_path / package)
        modules.append(package)

    yield register
    for module in modules:
        sys.modules.pop(module, None)


def test_a_detected_device_goes_before_the_built_in_ones(register, monkeypatch):
    register("acme", "absent", entry("absent", detect="False"))
    register("zenith", "present", entry("present"))
    assert choose_device().name == "present"
    monkeypatch.setenv("BACKEND_PLUGIN_DEVICE", "Absent")
    assert choose_device().name == "absent"
    monkeypatch.setenv("BACKEND_PLUGIN_DEVICE", "other")
    with pytest.raises(PluginError, match=r"names no device.*absent, present, .*cpu"):
        choose_device()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import acme_runtime", "acme registers the device toy .* No module named 'acme_runtime'"),
        ("", "acme:ENTRY, which cannot be loaded: AttributeError"),
        ("ENTRY = 'toy'", "is a str, not a DeviceEntry"),
        (entry("other"), "has the name 'other', not 'toy'"),
        (entry("toy", detect="1 / 0"), "toy device's detector failed: ZeroDivisionError"),
        (entry("toy", platform="pathlib.Path"), "pathlib.Path, is not a subclass of PluginPlat"),
        (entry("toy", platform="acme_core.Platform"), "No module named 'acme_core'"),
    ],
)
def test_a_broken_entry_stops_start_up_unless_another_is_named(
    register, monkeypatch, source, message
):
    register("acme", "toy", source)
    assert backend_plugin.select_platform() is None
    with pytest.raises(PluginError, match=message):
        backend_plugin.activate()
    monkeypatch.setenv("BACKEND_PLUGIN_DEVICE", "cpu")
    assert choose_device().name == "cpu"


def test_two_packages_may_not_share_a_name(register):
    register("acme", "toy", entry("toy"))
    register("zenith", "TOY", entry("toy"))
    with pytest.raises(PluginError, match="acme and zenith each register a device named toy"):
        choose_device()


def test_a_built_in_name_may_not_be_taken(register, monkeypatch):
    register("acme", "cpu", entry("cpu"))
    monkeypatch.setenv("BACKEND_PLUGIN_DEVICE", "cpu")
    with pytest.raises(PluginError, match="vllm-backend-plugin and acme each register"):
        choose_device()


def test_two_detected_devices_need_a_choice(register):
    register("acme", "one", entry("one"))
    register("zenith", "two", entry("two"))
    with pytest.raises(PluginError, match="Several devices are detected: one, two"):
        choose_device()
