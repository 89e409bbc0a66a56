"""Gates: conditions on the version and symbols of vLLM, or of a device's own software."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from packaging.version import InvalidVersion, Version

from backend_plugin.core.errors import PluginError


class Facts(Protocol):
    """What a gate may ask of the installed vLLM, or of a copy whose source `drift` reads.

    A path is "module" or "module:Outer.inner".
    """

    @property
    def version(self) -> str: ...

    def has_symbol(self, path: str) -> bool: ...

    def has_parameter(self, path: str, name: str) -> bool: ...


@dataclass(frozen=True)
class Gate:
    description: str
    is_open: Callable[[Facts], bool]

    def __and__(self, other: "Gate") -> "Gate":
        return Gate(
            f"{self.description} and {other.description}",
            lambda facts: self.is_open(facts) and other.is_open(facts),
        )

    def __bool__(self) -> bool:
        raise TypeError(f"Ask is_open() whether {self.description}.")


@dataclass(frozen=True)
class NamedGate:
    """A gate that selects among our own code paths, and that `doctor` lists. It changes nothing."""

    name: str
    reason: str
    upstream: str  # a link to the change that makes two paths necessary
    gate: Gate


ALWAYS = Gate("always", lambda _: True)


def symbol_exists(path: str) -> Gate:
    return Gate(f"{path} exists", lambda facts: facts.has_symbol(path))


def symbol_missing(path: str) -> Gate:
    return Gate(f"{path} is absent", lambda facts: not facts.has_symbol(path))


def takes_parameter(path: str, name: str) -> Gate:
    return Gate(f"{path} takes {name}", lambda facts: facts.has_parameter(path, name))


def parse_version(component: str, text: str) -> Version:
    try:
        return Version(text)
    except InvalidVersion:
        raise PluginError(f"{component}'s version, {text!r}, is not a version number.") from None


def release_of(version: Version) -> Version:
    """The release that a build is, or leads up to: 1.2 for 1.2rc1, 1.2.dev3 and 1.2.post1+cpu."""
    return Version(version.base_version)


def is_snapshot(version: Version) -> bool:
    """A development build lies somewhere between two releases, and is neither of them."""
    return version.is_devrelease


@dataclass(frozen=True)
class Component:
    """Something with a version, such as vLLM or a vendor's toolkit."""

    name: str
    read_version: Callable[[Facts], str]

    def version(self, facts: Facts) -> Version:
        return parse_version(self.name, self.read_version(facts))

    def version_is(self, release: str) -> Gate:
        """Open for that release, its candidates, its post-releases and any local build of them."""
        wanted = Version(release)

        def is_open(facts: Facts) -> bool:
            version = self.version(facts)
            return release_of(version) == wanted and not is_snapshot(version)

        return Gate(f"{self.name} is {release}", is_open)

    def at_least(self, release: str) -> Gate:
        """Open from the first build that leads up to `release`."""
        least = Version(release)
        return Gate(
            f"{self.name} >= {release}", lambda facts: release_of(self.version(facts)) >= least
        )

    def before(self, release: str) -> Gate:
        later = self.at_least(release)
        return Gate(f"{self.name} < {release}", lambda facts: not later.is_open(facts))

    def between(self, first: str, before: str) -> Gate:
        return self.at_least(first) & self.before(before)
