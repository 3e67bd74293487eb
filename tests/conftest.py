import os
from types import SimpleNamespace

import matplotlib
import pytest
import torch

from fastai_mpt.levers.graphs.recorder import RECORDERS
from fastai_mpt.planner.race import Race
from tape import TapeRecorder

matplotlib.use("Agg")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

AVAILABLE = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}


def pytest_collection_modifyitems(items):
    for item in items:
        for kind, available in AVAILABLE.items():
            if item.get_closest_marker(kind) and not available:
                item.add_marker(pytest.mark.skip(reason=f"no {kind} device"))


@pytest.fixture(params=["cpu", *(pytest.param(kind, marks=getattr(pytest.mark, kind)) for kind in AVAILABLE)])
def device(request):
    return request.param


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def card(request, monkeypatch):
    "A device that can replay"
    monkeypatch.setitem(RECORDERS, "cpu", TapeRecorder)
    return request.param


@pytest.fixture(params=["bf16", "fp16", "bf16+masters", "fp16+masters"])
def mode(request):
    "Arguments of to_mpt. The low scale keeps the first steps from being skipped"
    precision, _, masters = request.param.partition("+")
    scale = {"init_scale": 256} if precision == "fp16" else {}
    return {"precision": precision, "master_weights": bool(masters), **scale}


@pytest.fixture
def clock(monkeypatch):
    "Steps really run, but the race is told that they took `clock.cost(plan)` seconds, and a set-up `clock.setup` more"
    real, clock = Race.add, SimpleNamespace(plans=[], setup=0.0)
    clock.cost = lambda plan: 1.0 if plan.precision == "fp32" else 0.5

    def add(race, seconds, settled, batches):
        clock.plans.append(race.running)
        real(race, clock.cost(race.running) + clock.setup * (not settled) / 2, settled, batches)

    monkeypatch.setattr(Race, "add", add)
    return clock


@pytest.fixture(autouse=True)
def scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    matplotlib.pyplot.close("all")
