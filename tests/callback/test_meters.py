import mmap
import sys
import time

import pytest
import torch
from fastai.callback.progress import CSVLogger
from fastai.callback.tracker import SaveModelCallback
from fastai.callback.training import GradientAccumulation, ShortEpochCallback
from fastai.metrics import mae

from fastai_mpt import MemoryMeter, ThroughputMeter
from support import At, assert_same, rows, toy


@pytest.mark.filterwarnings("ignore:.*CUDA is not available", "ignore:Saved file")
@pytest.mark.parametrize("convert", [lambda learn: learn, lambda learn: learn.to_fp16()])
def test_meters_alone_add_columns_and_change_nothing_else(device, convert, capsys):
    def run(*meters):
        learn = convert(toy(device, bars=True, metrics=mae, cbs=[*meters, CSVLogger(), SaveModelCallback("mae")]))
        learn.fit(2)
        return learn, list(learn.recorder.metric_names), learn.recorder.values, learn.csv_logger.read_log()

    (learn, *recorded, log), (stock, *expected, _) = run(MemoryMeter(), ThroughputMeter()), run()
    assert recorded == expected and "samples/s" in capsys.readouterr().out
    assert list(log) == ["epoch", "train_loss", "valid_loss", "mae", "samples/s", "peak_MB", "time"]
    assert (log["samples/s"] > 0).all() and (log["peak_MB"] > 0).all()
    assert_same(learn, stock)
    assert learn.remove_cb(SaveModelCallback).validate() == stock.remove_cb(SaveModelCallback).validate()


def test_meters_can_be_left_out(capsys):
    toy(bars=True).to_mpt(meters=False, verbose=False).fit(1)
    output = capsys.readouterr().out
    assert "valid_loss  time" in output and "to_mpt" not in output


def test_samples_are_counted_as_they_come_and_time_goes_where_it_was_spent(device):
    learn = toy(device, data=rows(30), cbs=GradientAccumulation(16)).to_mpt()
    start = time.perf_counter()
    learn.fit(1, cbs=At("after_batch", lambda learn: time.sleep(0.05), None))
    meter = learn.throughput_meter
    assert meter.samples == 30 and meter.seconds["other"] >= 0.19
    assert max(meter.seconds, key=meter.seconds.get) == "other"
    assert 30 / (time.perf_counter() - start) < meter.samples_per_second < 30 / 0.2


def test_short_and_skipped_epochs():
    learn = toy(bars=True, cbs=CSVLogger()).to_mpt()
    learn.fit(2, start_epoch=1, cbs=ShortEpochCallback(0.3))
    assert learn.throughput_meter.samples == 24


def take_200_mb(device):
    if device != "cpu":
        return torch.ones(50_000_000, device=device)
    return mmap.mmap(-1, 200_000_000, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)  # new pages, whatever the heap has free


@pytest.mark.skipif(sys.platform != "linux", reason="other systems cannot reset the peak")
def test_the_peak_is_that_of_the_fit_so_far(device):
    learn = toy(device, cbs=[MemoryMeter(), CSVLogger()])
    held = []
    hold = At("after_loss", lambda learn: held.append(take_200_mb(device)), 0)
    learn.fit(2, cbs=[hold, At("after_batch", lambda learn: held.clear(), None)])
    first, second = learn.csv_logger.read_log()["peak_MB"]
    learn.fit(1)
    assert first == pytest.approx(second, abs=40) and first - learn.memory_meter.peak / 1e6 == pytest.approx(
        200, abs=40
    )
