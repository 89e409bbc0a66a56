"""pyproject.toml accounts for every package that the source imports."""

from importlib import metadata

from tests.support.dependencies import (
    PACKAGE,
    PYPROJECT,
    names_in,
    providers_of,
    source_files,
    third_party_imports,
)

DECLARED = PYPROJECT["project"]["dependencies"]
PROXY_GROUP = PYPROJECT["dependency-groups"]["proxy"]


def test_each_imported_package_is_declared_or_is_a_direct_requirement_of_vllm():
    installed = names_in(DECLARED) | names_in(metadata.requires("vllm"))
    imported = third_party_imports(source_files())
    assert {"torch", "vllm", "yarl"} <= imported
    assert {module for module in imported if not providers_of(module) & installed} == set()


def test_the_proxy_group_is_what_the_proxy_imports_and_the_wheel_requires_it_too():
    imported = third_party_imports((PACKAGE / "proxy").rglob("*.py"))
    assert set().union(*map(providers_of, imported)) == names_in(PROXY_GROUP)
    assert set(PROXY_GROUP) <= set(DECLARED)
