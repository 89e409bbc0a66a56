"""Read .github/lanes.json, or pin a commit of vLLM's main in it.

This runs before any environment exists, so it imports only the standard library.
"""

import argparse
import json
import re
from dataclasses import dataclass
from pathlib import Path

LANES_FILE = Path(__file__).parents[1] / ".github" / "lanes.json"


@dataclass(frozen=True)
class Lanes:
    torch_by_release: dict[str, str]  # oldest release first
    verified_main: str | None

    @classmethod
    def read(cls) -> "Lanes":
        pins = json.loads(LANES_FILE.read_text())
        torch_by_release = {release["vllm"]: release["torch"] for release in pins["releases"]}
        return cls(torch_by_release, pins["verified_main"])

    @property
    def releases(self) -> list[str]:
        return list(self.torch_by_release)

    @property
    def matrix(self) -> list[str]:
        """The lanes that a pull request must pass."""
        return self.releases + (["verified"] if self.verified_main else [])

    @property
    def one_per_torch(self) -> set[str]:
        """The oldest release of each torch version, but the newest release for its own."""
        order = [*reversed(self.releases), self.releases[-1]]
        return set({self.torch_by_release[release]: release for release in order}.values())


def pin_main(commit: str) -> None:
    if not re.fullmatch("[0-9a-f]{40}", commit):
        raise SystemExit(f"{commit!r} is not a full commit id of 40 hexadecimal digits.")
    pins = json.loads(LANES_FILE.read_text()) | {"verified_main": commit}
    LANES_FILE.write_text(json.dumps(pins, indent=2) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("releases", help="print the releases, oldest first")
    commands.add_parser("matrix", help="print a pull request's lanes as JSON")
    commands.add_parser("verified", help="print the verified commit")
    commands.add_parser("pin", help="set the verified commit").add_argument("commit")
    arguments, lanes = parser.parse_args(), Lanes.read()
    match arguments.command:
        case "releases":
            print(*lanes.releases)
        case "matrix":
            print(json.dumps(lanes.matrix))
        case "verified":
            if lanes.verified_main is None:
                raise SystemExit("No commit of vLLM's main is verified yet. Use VLLM=main.")
            print(lanes.verified_main)
        case "pin":
            pin_main(arguments.commit)


if __name__ == "__main__":
    main()
