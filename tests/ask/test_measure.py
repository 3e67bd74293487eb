from pathlib import Path

import pytest
from torch import nn

from fastai_mpt.ask.measure import held_bytes, step_peak
from fastai_mpt.ask.sandbox import PLAIN, Sandbox
from fastai_mpt.core.device import free_host_bytes
from support import rows, toy


def test_bytes_are_counted_exactly():
    learn = toy(model=lambda: nn.Sequential(nn.Linear(8, 512), nn.GELU(), nn.Linear(512, 1)), data=rows(256), bs=256)
    activation = 256 * 512 * 4
    with Sandbox(learn) as sandbox:
        batch = sandbox.first_batch()
        assert held_bytes(sandbox, PLAIN, batch)["activations"] == pytest.approx(2 * activation, rel=0.02)
        low = held_bytes(sandbox, {"precision": "bf16", "keep_fp32": ["2"]}, batch)
        assert low["activations"] == pytest.approx(1.5 * activation, rel=0.03) and low["16-bit weights"] <= 2 * 9 * 512
        assert step_peak(sandbox, PLAIN, sandbox.ready(batch, 2))[0] == pytest.approx(3 * activation, rel=0.1)
        with pytest.raises(MemoryError):
            step_peak(sandbox, PLAIN, sandbox.ready(batch, 2), limit=activation)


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
