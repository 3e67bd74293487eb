import gc
import importlib
import os
from contextlib import nullcontext
from types import SimpleNamespace

import matplotlib
import pytest
import torch

from fastai_mpt.speed.graph_capture import RECORDERS
from support import PATCHES
from tape import TapeRecorder

matplotlib.use("Agg")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

AVAILABLE = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}


def pytest_addoption(parser):
    parser.addoption(
        "--stand-in", action="store_true", help="run on the stand-in for a card, which takes a whole process"
    )


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        real = ["cpu", *(pytest.param(kind, marks=getattr(pytest.mark, kind)) for kind in AVAILABLE)]
        metafunc.parametrize("device", ["card"] if metafunc.config.getoption("stand_in") else real, indirect=True)


def pytest_collection_modifyitems(config, items):
    if config.getoption("stand_in"):
        items[:] = [item for item in items if is_for_the_stand_in(item)]
    else:
        items[:] = [item for item in items if "stand_in" not in item.fixturenames]
    for item in items:
        for kind, available in AVAILABLE.items():
            if item.get_closest_marker(kind) and not available:
                item.add_marker(pytest.mark.skip(reason=f"no {kind} device"))


def pytest_collection_finish():
    gc.freeze()  # many tests collect garbage, which would walk through all the libraries each time


def is_for_the_stand_in(item):
    "It is slow, so of the four 16-bit modes it gets two"
    mode = getattr(item, "callspec", SimpleNamespace(params={})).params.get("mode")
    takes_it = {"device", "stand_in"} & set(item.fixturenames) and not item.get_closest_marker("real_device")
    return takes_it and mode not in ("fp16", "bf16+masters")


@pytest.fixture
def stand_in():
    "The module of the stand-in"
    if not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"):
        pytest.skip("this torch has no Python backend")
    return importlib.import_module("stand_in")


@pytest.fixture
def device(request):
    with request.getfixturevalue("stand_in").Card() if request.param == "card" else nullcontext():
        yield request.param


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


@pytest.fixture(autouse=True)
def scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    PATCHES.undo()
    matplotlib.pyplot.close("all")
