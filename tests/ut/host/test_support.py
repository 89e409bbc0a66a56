from pathlib import Path
from types import SimpleNamespace

import pytest
import vllm

from backend_plugin.compat import support
from backend_plugin.compat.probes import call_with_accepted, find_symbol, has_parameter, has_symbol
from backend_plugin.compat.support import require_usable_vllm
from backend_plugin.compat.versions import VLLM, is_open, version_is
from backend_plugin.core.errors import PluginError


@pytest.fixture
def version(monkeypatch):
    return lambda text: monkeypatch.setenv("BACKEND_PLUGIN_VLLM_VERSION", text)


@pytest.mark.parametrize("text", ["0.31.0+cpu", "0.31.0+empty", "0.31.0rc2", "0.31.0.post1"])
def test_builds_of_a_supported_release_run_quietly(version, plugin_warnings, text):
    version(text)
    require_usable_vllm()
    assert version_is("0.31.0")
    assert plugin_warnings == []


@pytest.mark.parametrize("text", ["0.30.0", "0.1.dev1+g1234567"])
def test_too_old_is_one_message_with_the_range(version, text):
    version(text)
    with pytest.raises(PluginError, match=r"0\.31\.0 to 0\.35\.0.*BACKEND_PLUGIN_VLLM_VERSION"):
        require_usable_vllm()


@pytest.mark.slow
@pytest.mark.skipif(
    not is_open(VLLM.at_least("0.35")), reason="older releases lack names that newer ones must have"
)
def test_a_newer_release_that_has_everything_runs_with_one_warning(version, plugin_warnings):
    version("0.99.0.dev5")
    require_usable_vllm()
    assert len(plugin_warnings) == 1
    assert "untested" in plugin_warnings[0]


@pytest.mark.slow
def test_a_newer_release_that_lacks_something_names_it(version, monkeypatch, tmp_path):
    copy = tmp_path / "vllm"
    for source in (root := Path(vllm.__file__).parent).rglob("*.py"):
        link = copy / source.relative_to(root)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(source)
    (copy / "forward_context.py").unlink()
    monkeypatch.setattr(
        support, "find_spec", lambda _: SimpleNamespace(origin=copy / "__init__.py")
    )
    version("0.99.0")
    with pytest.raises(PluginError, match=r"(?s)this is 0\.99\.0.*forward_context"):
        require_usable_vllm()


def test_probes():
    assert has_symbol("vllm.v1.outputs:ModelRunnerOutput.req_ids")  # a field with no default
    assert not has_symbol("vllm.v1.outputs:ModelRunnerOutput.nothing")
    assert not has_symbol("vllm.no_such.package:thing")
    assert has_parameter("vllm.forward_context:set_forward_context", "num_tokens")
    assert not has_parameter("vllm.forward_context:set_forward_context", "nothing")
    assert find_symbol("vllm.no_such:x", "vllm:LLM").__name__ == "LLM"
    assert call_with_accepted(lambda a: a, a=1, b=2) == 1
    with pytest.raises(PluginError, match=r"no vllm:gone or vllm\.gone"):
        find_symbol("vllm:gone", "vllm.gone")


def test_a_module_with_a_missing_dependency_is_not_taken_for_absent(tmp_path, monkeypatch):
    (tmp_path / "needy.py").write_text("import not_installed_anywhere")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ModuleNotFoundError, match="not_installed_anywhere"):
        has_symbol("needy")
