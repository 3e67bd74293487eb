import gc
import inspect
import os
import sys

import matplotlib
import pytest
import torch

from fastai_mpt.ask import measure
from support import PATCHES

matplotlib.use("Agg")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

AVAILABLE = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
VIRTUAL_GPU = sys.modules["virtual_gpu"] if "VIRTUAL_GPU" in os.environ else None
if VIRTUAL_GPU:  # the CPU computes its products, and the largest would take minutes
    measure.MATRIX_SIZES = measure.MATRIX_SIZES[:4]


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        others = [pytest.param(kind, marks=getattr(pytest.mark, kind)) for kind in AVAILABLE]
        metafunc.parametrize("device", ["cpu", *others])


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        if {"gpu", "counts"} & set(item.fixturenames):
            item.add_marker(pytest.mark.cuda)
        if "bf16" in item.name or "bf16" in inspect.getsource(item.function):
            item.add_marker(pytest.mark.ampere)
        for kind, available in AVAILABLE.items():
            if item.get_closest_marker(kind) and not available:
                item.add_marker(pytest.mark.skip(reason=f"no {kind} device"))
        if VIRTUAL_GPU and item.get_closest_marker("cuda") and item.get_closest_marker("real_gpu"):
            item.add_marker(pytest.mark.skip(reason="the virtual GPU cannot show it"))


def pytest_collection_finish():
    gc.freeze()  # many tests collect garbage, which would walk through all the libraries each time


@pytest.fixture
def gpu():
    "The device of a test that needs CUDA, real or virtual"
    return "cuda"


@pytest.fixture
def counts():
    "The virtual GPU's launches, syncs and replays"
    if VIRTUAL_GPU is None:
        pytest.skip("only the virtual GPU counts")
    return VIRTUAL_GPU.counts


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
