import copy
import time
from functools import partial

import pytest
import torch
from fastai.callback import schedule  # noqa: F401  (it adds fine_tune)
from fastai.optimizer import SGD, OptimWrapper, ranger
from torch import nn

from fastai_mpt.core.hardware import Reading
from support import fit_in_16_bits, mlp, rows, toy, with_batchnorm


def slow(value):
    time.sleep(0.02)
    return value


def data_bound(device):
    learn = toy(device, data=rows(16))
    learn.dls.train.after_item = slow
    return learn


def overhead_bound(device):
    return toy(device, lambda: mlp(*(nn.Linear(16, 16) for _ in range(40))))


class Elementwise(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        x = x[:, :1] * self.weight
        for _ in range(8):
            x = x * 1.01 + 0.1
        return x.mean(1, keepdim=True)


def traffic_bound(device):
    return toy(device, lambda: Elementwise(2**19 if device == "cpu" else 2**23))


def arithmetic_bound(device):
    width = 768 if device == "cpu" else 8192
    layers = nn.Linear(8, width), nn.Linear(width, width), nn.Linear(width, width), nn.Linear(width, 1)
    learn = toy(device, lambda: nn.Sequential(*layers), lr=1e-6)
    learn.dls.loaders[0] = learn.dls.train.new([rows(2 * width)] * 2, bs=None)
    return learn


@pytest.mark.parametrize("use_mpt", [True, False])
@pytest.mark.parametrize(
    "build, limit, code",
    [
        (data_bound, "data", "num_workers ="),
        (overhead_bound, "overhead", "bs = 32"),
        (traffic_bound, "memory traffic", "compile=True"),
        (arithmetic_bound, "arithmetic", None),
    ],
)
@pytest.mark.real_gpu
def test_each_verdict_on_a_run_built_to_have_it(device, build, limit, code, use_mpt):
    learn = build(device).to_mpt("fp32") if use_mpt else build(device)
    learn.fit(2)
    report = learn.mpt_report()
    assert report.limit == limit and str(report).startswith(f"This run is limited by {limit}")
    codes = "".join(change.code for change in report.changes)
    assert "num_workers =" not in codes if code is None else code in codes
    assert report.time_is_estimated != use_mpt and ("estimated from extra steps" in str(report)) != use_mpt


def test_slow_batch_transforms_are_told_from_a_slow_loader():
    learn = toy().to_mpt()
    learn.dls.train.after_batch = slow
    learn.fit(1)
    seconds = learn.mpt_report().seconds
    assert seconds["batch transforms"] >= 0.02 > seconds["loader"]


@pytest.mark.parametrize("learn", [toy, lambda: toy().to_mpt()])
def test_without_a_fit_it_says_what_to_run(learn):
    assert "learn.fit(1)" in str(learn().mpt_report())


def test_types_and_memory_are_the_real_ones(device, mode):
    learn = fit_in_16_bits(toy(device, with_batchnorm).to_mpt(**mode), 1)
    report, low = learn.mpt_report(), mode["precision"]
    linear = {(row["weights"], row["computes"]) for row in report.dtypes if row["layer"] == "Linear"}
    assert linear == {(low if mode["master_weights"] else "fp32", low), ("fp32", "fp32")}
    size = 4 * sum(p.numel() for p in learn.model.parameters())
    assert (report.memory["gradients"], report.memory["optimizer state"]) == (size, 2 * size)
    assert report.skipped == 0 and (device == "cuda" or report.utilisation is report.joules is None)


def test_sensor_readings_reach_the_report():
    learn = toy().to_mpt()
    learn.fit(1)
    learn.throughput_meter.readings = [Reading(0, 100), Reading(0.5, 130, 1, ()), Reading(0.7, 160, 1, ("heat",))]
    report = learn.mpt_report()
    assert (report.utilisation, report.joules, report.throttled_by) == (0.6, 60, ["heat"])


@pytest.mark.parametrize("opt_func, copies", [(SGD, 0), (ranger, 3), (partial(OptimWrapper, opt=torch.optim.Adam), 2)])
def test_the_optimizer_in_use_is_the_one_that_is_measured(opt_func, copies):
    learn = toy()
    learn.opt = opt_func(list(learn.model.parameters()), lr=0.1)
    learn.fit(2)
    before = copy.deepcopy(learn.opt.state_dict()["state"])
    memory = learn.mpt_report().memory
    assert memory["optimizer state"] == pytest.approx(copies * memory["weights"], abs=16)
    torch.testing.assert_close(learn.opt.state_dict()["state"], before)
    assert learn.opt.hypers[0]["lr"] == 0.01


def test_batches_lost_in_both_halves_of_fine_tune_open_the_report():
    x, y = rows()
    x[0] = torch.nan
    learn = toy(data=(x, y)).to_mpt("bf16")
    learn.fine_tune(2)
    report = learn.mpt_report()
    assert str(report).startswith("3 of 12 training batches were skipped") and report.limit


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_the_advice_starts_from_the_workers_that_the_loader_has(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda process: range(16), raising=False)
    learn = data_bound("cpu").to_mpt()
    learn.dls.loaders[0] = learn.dls.train.new(num_workers=3)
    learn.fit(1)
    assert "num_workers = 6" in "".join(change.code for change in learn.mpt_report().changes)
