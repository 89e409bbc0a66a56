"""No test may take just any exception for the outcome that it expects."""

import ast

import pytest

from tests.support.tools import ROOT

# A typing error in the test, or any other of its assertions, would raise one of these too.
TOO_BROAD = {"BaseException", "Exception", "AssertionError", "AttributeError", "NameError"}


def blind_spots(source):
    """The lines that swallow such an exception, or expect one without saying which."""
    return [node.lineno for node in ast.walk(ast.parse(source)) if _is_blind(node)]


def _is_blind(node):
    match node:
        case ast.ExceptHandler(type=caught, body=[ast.Pass() | ast.Continue()]):
            return caught is None or _names_a_broad_one([caught])
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name), args=caught):
            unnamed = name == "raises" and "match" not in {word.arg for word in node.keywords}
            return (name == "suppress" or unnamed) and _names_a_broad_one(caught)
    return False


def _names_a_broad_one(nodes):
    return any(getattr(part, "id", None) in TOO_BROAD for node in nodes for part in ast.walk(node))


@pytest.mark.parametrize(
    ("source", "lines"),
    [
        ("with suppress(Exception): f()", [1]),
        ("with pytest.raises((KeyError, AssertionError)): f()", [1]),
        ("try: f()\nexcept Exception: pass", [2]),
        ("with pytest.raises(Exception, match='why'), suppress(KeyError): f()", []),
    ],
)
def test_blind_spots_are_found(source, lines):
    assert blind_spots(source) == lines


def test_no_test_has_a_blind_spot():
    files = sorted(ROOT.glob("tests/**/*.py"))
    assert len(files) > 100
    assert [f"{path}:{line}" for path in files for line in blind_spots(path.read_text())] == []
