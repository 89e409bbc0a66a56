"""Each GitHub job prepares a hosted runner for what it then runs."""

import re

import pytest
import yaml

from tests.support.tools import ROOT

JOBS = {
    f"{path.stem}/{name}": {**job, "env": workflow.get("env", {}) | job.get("env", {})}
    for path in sorted(ROOT.glob(".github/workflows/*.yml"))
    for workflow in [yaml.safe_load(path.read_text())]
    for name, job in workflow["jobs"].items()
    if "steps" in job
}
SCRIPTS = {
    name: "\n".join(step.get("run") or step["uses"] for step in job["steps"])
    for name, job in JOBS.items()
}
TESTING = [name for name, script in SCRIPTS.items() if "make test" in script]


def test_the_jobs_that_test_are_found():
    assert {"main2main/verify", "pull-request/lane", "pull-request/source"} <= set(TESTING)


@pytest.mark.parametrize("name", TESTING)
def test_a_job_that_tests_first_gets_namespaces_disk_space_and_tools(name):
    before = SCRIPTS[name].partition("make test")[0]
    assert "kernel.apparmor_restrict_unprivileged_userns=0" in before
    assert "rm -rf /usr/local/lib/android" in before
    assert "make system-tools" in before
    assert JOBS[name]["env"]["REQUIRE_ALL_TOOLS"] == "1"


@pytest.mark.parametrize("name", JOBS)
def test_a_job_checks_out_and_names_only_targets_that_exist(name):
    makefiles = [ROOT / "Makefile", *ROOT.glob("*/*.mk"), *ROOT.glob("tests/*/*.mk")]
    rules = "\n".join(path.read_text() for path in makefiles)
    used = set(re.findall(r"\bmake ([\w-]+)", SCRIPTS[name]))
    assert SCRIPTS[name].startswith("actions/checkout@")
    assert used
    assert used <= set(re.findall(r"^([\w-]+):", rules, re.MULTILINE))
    if "lint" in used:  # it installs actionlint
        assert "setup-micromamba" in SCRIPTS[name].partition("make lint")[0]
