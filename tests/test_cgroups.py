import os

import pytest

from onnxkiln import SessionOptions
from onnxkiln.base import cgroups
from onnxkiln.ort import options

UNIT = "system.slice/app.service"


@pytest.fixture
def limits(tmp_path, monkeypatch):
    """The default threads and memory limit on a machine of eight cores with these control groups."""
    monkeypatch.setattr(cgroups, "_PROCESS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)

    def read(membership, files, root="/"):
        for name, text in files.items():
            (path := tmp_path / "c groups" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n")
        top = rf"{tmp_path}/c\040groups"
        (tmp_path / "cgroup").write_text(membership)
        (tmp_path / "mountinfo").write_text(
            "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
            f"30 22 0:26 {root} {top}/v2 rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
            f"31 22 0:27 {root} {top}/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
            f"32 22 0:28 {root} {top}/memory rw - cgroup cgroup rw,memory\n"
        )
        return options.thread_count(None), options.memory_limit(SessionOptions())

    return read


@pytest.mark.parametrize(
    ("quota", "threads"), [("max 100000", 8), ("250000 100000", 3), ("6400000 100000", 8)]
)
def test_the_default_thread_count_keeps_to_the_container_quota(limits, quota, threads):
    assert limits("0::/\n", {"v2/cpu.max": quota})[0] == threads


@pytest.mark.parametrize("tightest", ["", "system.slice", UNIT])
def test_the_tightest_of_a_group_and_its_ancestors_counts(limits, tightest):
    files = {"v2/user.slice/cpu.max": "1 100000", "v2/user.slice/memory.max": 1}
    for group in ("", "system.slice", UNIT):
        files[f"v2/{group}/cpu.max"] = "200000 100000" if group == tightest else "500000 100000"
        files[f"v2/{group}/memory.max"] = 1000 if group == tightest else "max"
    assert limits(f"0::/{UNIT}\n", files) == (2, 1000)


def test_in_version_1_each_controller_has_its_own_group(limits):
    files = {
        "cpu,cpuacct/a/cpu.cfs_quota_us": 150000,
        "cpu,cpuacct/a/cpu.cfs_period_us": 50000,
        "cpu,cpuacct/a/b/cpu.cfs_quota_us": -1,
        "cpu,cpuacct/a/b/cpu.cfs_period_us": 100000,
        "memory/a/memory.limit_in_bytes": 1,
        "memory/c:d/memory.limit_in_bytes": 4096,
        "memory/memory.limit_in_bytes": 2**63 - 4096,
    }
    assert limits("4:memory:/c:d\n3:cpuset:/e\n2:cpu,cpuacct:/a/b\n0::/\n", files) == (3, 4096)


def test_a_container_may_mount_its_own_group_as_the_top(limits):
    files = {"v2/cpu.max": "400000 100000", "v2/job/memory.max": 512}
    assert limits("0::/docker/abc/job\n", files, root="/docker/abc") == (4, 512)


def test_without_control_groups_the_machine_is_the_limit(limits):
    assert limits("", {}) == (8, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
