"""Writes the /proc and /sys files of machines that we lack."""

import os

MIB = 2**20


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


def write_cgroup(root, version, memory=None, cpus=None, page_cache=0, group="/pod/app", at=None):
    """`memory` is (limit, usage). The limits are set on `at`: the process's group by default."""
    at = (group if at is None else at).strip("/")
    limit, usage = memory or (None, 0)
    quota = None if cpus is None else int(cpus * 100_000)
    if version == 2:
        own = f"sys/fs/cgroup/{at}"
        files = {
            "proc/self/cgroup": f"0::{group}",
            "proc/self/mountinfo": "30 24 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw",
            f"{own}/memory.max": limit or "max",
            f"{own}/memory.current": usage,
            f"{own}/memory.stat": f"anon 1\ninactive_file {page_cache}\nactive_file 0",
            f"{own}/cpu.max": f"{quota or 'max'} 100000",
        }
    else:
        # As Docker mounts them: the container's own group is the top of each tree.
        own, cpu = "sys/fs/cgroup/memory", "sys/fs/cgroup/cpu,cpuacct"
        files = {
            "proc/self/cgroup": f"5:memory:{group}\n3:cpu,cpuacct:{group}\n1:name=systemd:/",
            "proc/self/mountinfo": (
                "20 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
                f"31 24 0:27 {group} /{own} ro - cgroup cgroup rw,memory\n"
                f"32 24 0:28 {group} /{cpu} ro - cgroup cgroup rw,cpu,cpuacct"
            ),
            f"{own}/memory.limit_in_bytes": limit or 9223372036854771712,
            f"{own}/memory.usage_in_bytes": usage,
            f"{own}/memory.stat": f"rss 1\ntotal_inactive_file {page_cache}",
            f"{cpu}/cpu.cfs_quota_us": quota or -1,
            f"{cpu}/cpu.cfs_period_us": 100_000,
        }
    write_files(root, files)


def write_numa_nodes(root, node_of):
    for cpu in os.sched_getaffinity(0):
        (root / f"sys/devices/system/cpu/cpu{cpu}/node{node_of(cpu)}").mkdir(parents=True)


def write_node_memory(root, node, total, free, page_cache=0):
    """The sizes are in KiB."""
    sizes = {"MemTotal": total, "MemFree": free, "Active(file)": 0, "Inactive(file)": page_cache}
    lines = (f"Node {node} {name}: {size:>12} kB" for name, size in sizes.items())
    write_files(root, {f"sys/devices/system/node/node{node}/meminfo": "\n".join(lines)})
