"""Limits, read from files laid out as the kernel lays out /proc and the cgroups."""

import pytest

from umbel.profiling.machine import usable_cores, usable_memory_bytes


@pytest.fixture
def lay_out(tmp_path, pin_cores):
    def write(membership, filesystem, files, root="/"):
        mount = f"30 24 0:26 {root} {tmp_path}/the\\040groups rw shared:4 - {filesystem}\n"
        files = {f"the groups/{name}": text for name, text in files.items()}
        for name, text in {"proc/cgroup": membership, "proc/mountinfo": mount, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return tmp_path / "proc"

    pin_cores(2)
    return write


def test_affinity_limits_the_cores(pin_cores):
    pin_cores(1)
    assert usable_cores() == 1


@pytest.mark.parametrize(
    ("quota", "cores"), [("max", 2), ("50000", 1), ("150000", 2), ("900000", 2)]
)
def test_v2_quota_of_a_parent_group_limits_the_cores(lay_out, quota, cores):
    files = {"a/cpu.max": f"{quota} 100000\n", "a/b/cpu.max": "max 100000\n"}
    assert usable_cores(lay_out("0::/a/b\n", "cgroup2 cgroup2 rw", files)) == cores


@pytest.mark.parametrize(("quota", "cores"), [("-1", 2), ("100000", 1)])
def test_v1_quota_limits_the_cores_in_a_container(lay_out, quota, cores):
    files = {"cpu.cfs_quota_us": quota, "cpu.cfs_period_us": "100000"}
    proc = lay_out("3:cpu,cpuacct:/docker/x\n", "cgroup cgroup rw,cpu,cpuacct", files, "/docker/x")
    assert usable_cores(proc) == cores


def test_v2_memory_is_the_limit_less_what_cannot_be_dropped(lay_out):
    files = {
        "a/memory.max": "9000\n",
        "a/memory.high": "max\n",
        "a/memory.current": "5000\n",
        "a/memory.stat": "anon 2000\nactive_file 1000\ninactive_file 2000\n",
    }
    assert usable_memory_bytes(lay_out("0::/a\n", "cgroup2 cgroup2 rw", files)) == 7000


def test_v1_memory_counts_the_groups_below_too(lay_out):
    files = {
        "a/memory.limit_in_bytes": "9000\n",
        "a/memory.usage_in_bytes": "5000\n",
        "a/memory.stat": "inactive_file 1\ntotal_inactive_file 500\n",
    }
    assert usable_memory_bytes(lay_out("5:memory:/a\n", "cgroup cgroup rw,memory", files)) == 4500


def test_system_without_cgroups_has_all_its_cores_and_free_memory(tmp_path, pin_cores):
    pin_cores(2)
    assert usable_cores(tmp_path) == 2
    assert usable_memory_bytes(tmp_path) > 10**8
