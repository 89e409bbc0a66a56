"""What the schema cannot see: that the manifests fit the programs they start, and each other."""

import argparse
from dataclasses import dataclass, fields
from functools import cache
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
import yaml
from fastapi import FastAPI
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.entrypoints.serve.instrumentator import health
from vllm.utils.argparse_utils import FlexibleArgumentParser

from backend_plugin.cli import proxy
from backend_plugin.host.connector.config import settle_connector
from backend_plugin.proxy.options import ProxyOptions
from backend_plugin.proxy.routes import Routes
from backend_plugin.settings import Variables
from tests.support.tools import ROOT

OBJECTS = [
    each
    for path in sorted(ROOT.glob("deploy/kubernetes/*.yaml"))
    for each in yaml.safe_load_all(path.read_text())
]


def of_kind(*kinds):
    return {each["metadata"]["name"]: each["spec"] for each in OBJECTS if each["kind"] in kinds}


@cache
def serve_parser():
    return ServeSubcommand().subparser_init(FlexibleArgumentParser().add_subparsers())


@dataclass
class Workload:
    spec: dict

    def __post_init__(self):
        self.pod = self.spec["template"]["spec"]
        self.labels = self.spec["template"]["metadata"]["labels"]
        (self.container,) = self.pod["containers"]
        self.ports = {port["name"]: port["containerPort"] for port in self.container["ports"]}
        self.variables = {variable["name"]: variable for variable in self.container["env"]}
        self.is_proxy = self.container["command"] == ["backend-plugin", "proxy"]

    def options(self):
        if self.is_proxy:
            proxy.add_arguments(parser := argparse.ArgumentParser())
            parsed = vars(parser.parse_args(self.container["args"]))
            return ProxyOptions(**{each.name: parsed[each.name] for each in fields(ProxyOptions)})
        assert self.container["command"] == ["vllm", "serve"]
        parsed = serve_parser().parse_args(self.container["args"])
        ServeSubcommand().validate(parsed)
        return parsed

    def routes(self):
        if self.is_proxy:
            router = Routes(None, self.options()).application().router
            return {route.resource.canonical for route in router.routes() if route.method == "GET"}
        (app := FastAPI()).include_router(health.router)
        return set(app.openapi()["paths"])


WORKLOADS = {name: Workload(spec) for name, spec in of_kind("Deployment", "StatefulSet").items()}
SPLIT = ["split-decode", "split-prefill", "split-proxy"]
each_workload = pytest.mark.parametrize("workload", WORKLOADS.values(), ids=WORKLOADS)


def selected_by(labels):
    return sorted(name for name, each in WORKLOADS.items() if labels.items() <= each.labels.items())


@each_workload
def test_the_command_parses_and_listens_where_the_probes_ask(workload):
    options = workload.options()
    assert options.host == "0.0.0.0"
    for name in ("startupProbe", "readinessProbe", "livenessProbe"):
        probe = workload.container[name]
        assert workload.ports[(probe.get("httpGet") or probe["tcpSocket"])["port"]] == options.port
        if "httpGet" in probe:
            assert probe["httpGet"]["path"] in workload.routes()


@each_workload
def test_running_requests_may_finish_before_the_pod_is_killed(workload):
    hook = workload.container.get("lifecycle")
    pause = float(hook["preStop"]["exec"]["command"][1]) if hook else 0
    timeout = workload.options().shutdown_timeout
    assert 0 < timeout < workload.pod["terminationGracePeriodSeconds"] - pause


@each_workload
def test_a_pod_has_limits_and_only_variables_that_were_meant(workload, monkeypatch):
    assert set(workload.container["resources"]["limits"]) == {"cpu", "memory"}
    assert workload.pod["enableServiceLinks"] is False
    for name in workload.variables:
        monkeypatch.setenv(name, "x")
    assert not set(Variables.misspelt()) & set(workload.variables)


@pytest.mark.parametrize("name", [name for name, each in WORKLOADS.items() if not each.is_proxy])
def test_an_engine_can_write_its_caches_and_its_shared_memory(name):
    workload = WORKLOADS[name]
    volumes = {volume["name"]: volume["emptyDir"] for volume in workload.pod["volumes"]}
    mounts = {m["mountPath"]: volumes[m["name"]] for m in workload.container["volumeMounts"]}
    home = (ROOT / "deploy/cpu.Dockerfile").read_text().partition(" HOME=")[2].split()[0]
    assert {home, "/tmp"} <= set(mounts)
    assert mounts["/dev/shm"]["medium"] == "Memory"


@pytest.mark.parametrize(("flag", "role"), [("prefill", "kv_producer"), ("decode", "kv_consumer")])
def test_the_proxy_names_every_instance_and_each_has_the_connector_in_its_role(flag, role):
    front, instance = WORKLOADS["split-proxy"], WORKLOADS[name := f"split-{flag}"]
    options, service = instance.options(), instance.spec["serviceName"]
    assert of_kind("Service")[service]["clusterIP"] == "None"
    assert [urlsplit(url).netloc for url in getattr(front.options(), flag)] == [
        f"{name}-{number}.{service}:{options.port}" for number in range(instance.spec["replicas"])
    ]

    transfer = options.kv_transfer_config
    settle_connector(SimpleNamespace(kv_transfer_config=transfer))
    assert (transfer.kv_role, transfer.kv_port) == (role, instance.ports["kv"])
    address = instance.variables["VLLM_HOST_IP"]["valueFrom"]
    assert address == {"fieldRef": {"fieldPath": "status.podIP"}}
    token = "BACKEND_PLUGIN_TRANSFER_TOKEN"
    assert instance.variables[token] == front.variables[token]


def test_each_selector_finds_the_pods_that_it_is_for():
    assert {name: selected_by(spec["selector"]) for name, spec in of_kind("Service").items()} == {
        "llm-server": ["llm-server"],
        "split-proxy": ["split-proxy"],
        "split-instances": SPLIT[:2],
    }
    for name, workload in WORKLOADS.items():
        assert selected_by(workload.spec["selector"]["matchLabels"]) == [name]
    (policy,) = of_kind("NetworkPolicy").values()
    assert selected_by(policy["podSelector"]["matchLabels"]) == SPLIT[:2]
    assert selected_by(policy["ingress"][0]["from"][0]["podSelector"]["matchLabels"]) == SPLIT
