import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support import assert_same


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_real_processes_take_one_plan_and_skip_together(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    here = Path(__file__).parent
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"PYTHONPATH": str(here.parent), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, here / "two_ranks.py", tmp_path]
    children = [subprocess.Popen(command, env=os.environ | shared | {"RANK": r, "LOCAL_RANK": r}) for r in "01"]
    try:
        assert [child.wait(timeout=240) for child in children] == [0, 0]
    finally:
        for child in children:
            child.kill()
    first, second = (torch.load(tmp_path / f"{rank}.pt", weights_only=False) for rank in "01")
    for case, result in first.items():
        for rank in (result, second[case]):  # each counts its own blocks and bytes
            del rank["plan"]["memory"], rank["plan"]["reasons"]
        assert_same(result["weights"], second[case]["weights"])
        assert result["finite"] and second[case]["finite"]
        for key in ("plan", "history", "speed", "dtypes"):
            assert result[key] == second[case][key], (case, key)
    causes = {case: [cause for _, cause in result["history"] if cause] for case, result in first.items()}
    assert causes == {
        "bf16": ["input"],
        "fp16": ["input"],
        "gradient": ["backward"],
        "overflow": [],
        "auto": [],
        "memory": [],
        "scale": [],
    }
    assert first["memory"]["plan"]["part_size"] == 4  # although only the other rank ran out
    assert (first["bf16"]["dtypes"], first["fp16"]["dtypes"]) == ({torch.bfloat16}, {torch.float16})
    assert (first["fp16"]["history"][-1][0], first["gradient"]["history"][-1][0]) == (64, 64)
    assert "1" in first["overflow"]["plan"]["fp32_layers"]
    assert first["auto"]["speed"] == pytest.approx(2 * min(rank["auto"]["own speed"] for rank in (first, second)))
    for case in ("bf16", "fp16", "auto"):  # in a steady step, the ranks vote with tensors
        assert first[case]["pickled"] & {(1, True, 0), (1, True, 1), (1, True, 2)} == {(1, True, 0)}
