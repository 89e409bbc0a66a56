from types import SimpleNamespace

import pytest

from backend_plugin.core.errors import PluginError
from backend_plugin.core.gates import Component

TOOLKIT = Component("Toolkit", lambda facts: facts.version)


def is_open(gate, version):
    return gate.is_open(SimpleNamespace(version=version))


@pytest.mark.parametrize(
    ("version", "is_it", "at_least"),
    [
        ("0.32.0", True, True),
        ("0.32", True, True),
        ("0.32.0+cpu", True, True),
        ("0.32.0+empty", True, True),
        ("0.32.0rc1", True, True),
        ("0.32.0.post2", True, True),
        ("0.32.0.dev7+g1a2b3c", False, True),
        ("0.32.1rc1.dev7", False, True),
        ("0.100.0", False, True),
        ("0.31.9.post1", False, False),
        ("0.4.0", False, False),
        ("0.1.dev1", False, False),
    ],
)
def test_versions_compare_as_releases(version, is_it, at_least):
    assert is_open(TOOLKIT.version_is("0.32.0"), version) == is_it
    assert is_open(TOOLKIT.at_least("0.32.0"), version) == at_least
    assert is_open(TOOLKIT.before("0.32.0"), version) != at_least


def test_a_range_includes_its_start_only():
    gate = TOOLKIT.between("8.3", "9")
    versions = ["8.2.RC2", "8.3.RC1", "8.10", "9.0.0"]
    assert [is_open(gate, version) for version in versions] == [False, True, True, False]
    assert gate.description == "Toolkit >= 8.3 and Toolkit < 9"


def test_a_version_that_is_no_number_is_named():
    with pytest.raises(PluginError, match="Toolkit's version, 'main'"):
        is_open(TOOLKIT.at_least("1"), "main")


def test_a_gate_cannot_be_mistaken_for_its_answer():
    with pytest.raises(TypeError, match="is_open"):
        bool(TOOLKIT.at_least("1"))
