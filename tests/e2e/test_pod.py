"""`vllm serve` with one rank in a container, beside `doctor` in the same container."""

import json
import os
import re
import subprocess
from pathlib import Path

import httpx
import pytest

from backend_plugin.compat.probes import has_symbol
from backend_plugin.core.memory import format_bytes
from backend_plugin.system.threads import format_cpus
from tests.support.cgroups import MIB, write_files
from tests.support.namespaces import require_namespaces
from tests.support.server import BIN, serve
from tests.support.tiny_models import tiny_model

FLAGS = ["--skip-tokenizer-init", "--dtype=float32", "--max-num-seqs=2000"]
VARIABLES = {"OMP_PROC_BIND": "true", "VLLM_SERVER_DEV_MODE": "1"}
LIMIT, USED = 4096 * MIB, 2048 * MIB


@pytest.fixture(scope="module")
def in_pod(tmp_path_factory):
    """A command prefix. As Docker does, it mounts the container's group as the top of each cgroup
    tree, and leaves a deeper path in /proc. The quota is 1.5 CPUs."""
    require_namespaces()
    folder = tmp_path_factory.mktemp("pod")
    v2 = {"cpu.max": "150000 100000", "memory.high": LIMIT, "memory.current": USED}
    v1 = {"cpu.cfs_quota_us": 150_000, "cpu.cfs_period_us": 100_000}
    v1 |= {"memory.limit_in_bytes": LIMIT, "memory.usage_in_bytes": USED}
    mounts = re.findall(r"/sys/fs/cgroup(\S*) (cgroup2?) ", Path("/proc/mounts").read_text())
    assert mounts, "this system has no cgroup tree to cover"
    for top, kind in mounts:
        write_files(folder / f"tree{top}", v2 if kind == "cgroup2" else v1)
    groups = re.sub(r"(?m):/.*", ":/kubepods/pod/app", Path("/proc/self/cgroup").read_text())
    (folder / "groups").write_text(groups)
    script = (
        'mount --bind "$0/tree" /sys/fs/cgroup && mount --bind "$0/groups" /proc/$$/cgroup '
        '&& exec "$@"'
    )
    return ["unshare", "-rm", "sh", "-c", script, folder]


@pytest.fixture(scope="module")
def server(in_pod, tmp_path_factory):
    log = tmp_path_factory.mktemp("server") / "log"
    with serve(tiny_model("llama"), *FLAGS, log=log, variables=VARIABLES, prefix=in_pod) as running:
        yield running


def answers(server):
    body = {"prompt": [5, 6], "max_tokens": 2}
    return httpx.post(f"{server.url}/v1/completions", json=body, timeout=60).is_success


def test_doctor_and_the_log_agree(in_pod, server):
    command = [*in_pod, BIN / "backend-plugin", "doctor", tiny_model("llama"), *FLAGS, "--json"]
    done = subprocess.run(command, env=os.environ | VARIABLES, capture_output=True, timeout=300)
    report, log = json.loads(done.stdout), server.log.read_text()
    assert report["problems"] == report["warnings"] == []
    cpus = format_cpus(os.sched_getaffinity(0))
    assert (report["device"]["cpus"], report["device"]["threads"]) == (cpus, 1)
    assert f"cpus: {cpus}, threads: 1)" in log
    assert report["memory"] == {"total_bytes": LIMIT, "free_bytes": LIMIT - USED}
    assert f"{format_bytes(report['model']['activations_bytes'])} is set aside" in log
    # doctor also allows for the API server, which these cgroup files leave out.
    cache = float(re.search(r"The KV cache takes up to (\S+) MiB", log)[1]) * MIB
    assert 400 * MIB < report["model"]["cache_bytes"] <= cache < (LIMIT - USED) / 2


def test_the_readiness_probe_passes_while_idle(server):
    has_route = has_symbol("vllm.v1.worker.worker_base:WorkerBase.probe_forward")
    for _ in range(2):
        reply = httpx.get(f"{server.url}/health_generate", timeout=60)
        assert reply.status_code == (200 if has_route else 404)
        assert answers(server)


def test_sleep_is_refused_and_serving_goes_on(server):
    assert httpx.post(f"{server.url}/sleep?level=1").is_error
    assert "does not support sleep mode" in server.log.read_text()
    assert answers(server)
    for route in ("sleep?level=0", "wake_up", "pause", "resume", "reset_encoder_cache"):
        assert httpx.post(f"{server.url}/{route}").is_success
    assert answers(server)
