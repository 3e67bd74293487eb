from pathlib import Path

import pytest
from torch import nn

from fastai_mpt.core.memory_use import free_host_bytes
from fastai_mpt.measure import memory
from fastai_mpt.plan import Plan
from fastai_mpt.rehearsal.outside import rehearse
from support import rows, toy


def test_bytes_are_counted_exactly():
    learn = toy(model=lambda: nn.Sequential(nn.Linear(8, 512), nn.GELU(), nn.Linear(512, 1)), data=rows(256), bs=256)
    activation = 256 * 512 * 4
    with rehearse(learn) as stage:
        assert memory.held_for_backward(stage, Plan()) == pytest.approx(2 * activation, rel=0.02)
        assert memory.held_for_backward(stage, Plan.of("bf16")) == pytest.approx(activation, rel=0.03)
        assert memory.step_peak(stage, Plan()) == pytest.approx(3 * activation, rel=0.1)
        with pytest.raises(MemoryError):
            memory.step_peak(stage, Plan(), limit=activation)


def test_a_containers_limit_counts(monkeypatch):
    files = {
        "/proc/meminfo": "MemAvailable:   1000000 kB",
        "/proc/self/cgroup": "0::/pod/job",
        "/sys/fs/cgroup/pod/job/memory.max": "max",
        "/sys/fs/cgroup/pod/memory.max": "5000",
        "/sys/fs/cgroup/pod/memory.current": "3000",
        "/sys/fs/cgroup/pod/memory.stat": "anon 7\ninactive_file 500",
    }
    monkeypatch.setattr(Path, "read_text", lambda path: files.get(str(path), ""))
    assert free_host_bytes() == 2500
