"Bad batches, and what the guard makes of them"

import gc
import warnings

import pytest
import torch
from fastai.callback.core import CancelBackwardException, CancelBatchException, CancelStepException
from fastai.callback.tracker import TerminateOnNaNCallback
from fastai.callback.training import GradientAccumulation
from fastai.optimizer import SGD
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from support import (
    At,
    assert_at_rest,
    assert_same,
    fit_in_16_bits,
    mlp,
    raising,
    rows,
    toy,
    with_batchnorm,
    without_batch,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*batches were skipped")


def spoilt(batch, part=0, value=torch.nan, n=32):
    data = rows(n)
    data[part][8 * batch + 1, 0] = value
    return data


@pytest.mark.parametrize("batch, part, value", [(0, 0, torch.nan), (1, 0, torch.inf), (3, 1, torch.nan)])
def test_a_bad_batch_leaves_no_trace(device, mode, batch, part, value):
    learn = toy(device, with_batchnorm, spoilt(batch, part, value)).to_mpt(**mode)
    clean = toy(device, with_batchnorm, without_batch(rows(), batch)).to_mpt(**mode)
    with pytest.warns(UserWarning, match=f"2 of 8 batches were skipped.*{['input', 'target'][part]} 0 of the batch"):
        fit_in_16_bits(learn, 2)
    clean.fit(2)
    assert_same(learn, clean)
    assert learn.recorder.losses == clean.recorder.losses and learn.recorder.values == clean.recorder.values
    assert learn.mpt.n_skipped == 2 and learn.mpt.loss_scale == clean.mpt.loss_scale


@pytest.mark.parametrize("batch", [1, 2])
def test_a_bad_batch_stays_out_of_an_accumulation_window(device, mode, batch):
    learners = [
        toy(device, data=data, cbs=GradientAccumulation(24)).to_mpt(**mode)
        for data in (spoilt(batch, n=56), without_batch(rows(56), batch))
    ]
    assert_same(*(fit_in_16_bits(learn, 1) for learn in learners))


@pytest.mark.parametrize("batch", [0, 2])
def test_an_outlier_is_rolled_back_and_moves_no_layer(device, batch):
    x, y = rows()
    x[8 * batch : 8 * batch + 8] *= 1e6
    learn = fit_in_16_bits(toy(device, with_batchnorm, (x, y)).to_mpt("fp16", init_scale=256), 6)
    clean = fit_in_16_bits(toy(device, with_batchnorm, without_batch(rows(), batch)).to_mpt("fp16", init_scale=256), 6)
    assert_same(learn, clean)
    assert {step.skipped for step in learn.mpt.history} == {None, "forward"}
    assert learn.mpt.plan.keep_fp32 == clean.mpt.plan.keep_fp32 and learn.mpt.loss_scale == 256


def test_statistics_that_overflow_behind_a_finite_output_are_rolled_back(device):
    x, y = rows()
    x[8:16] *= 1e20
    learn = fit_in_16_bits(toy(device, with_batchnorm, (x, y)).to_mpt("bf16"), 1)
    assert learn.mpt.history[1].skipped == "forward"
    assert_at_rest(learn)


class Remembers(nn.Sequential):
    def __init__(self):
        super().__init__(*mlp())
        self.average = nn.Parameter(torch.zeros(8), requires_grad=False)
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))
        self.register_buffer("replaced", torch.zeros(8))
        self.total, self.calls = torch.zeros(8), 0

    def forward(self, x):
        if self.training:
            self.average.data.lerp_(x.mean(0), 0.1)
            self.replaced = self.replaced + x.mean(0)
            self.total += x.mean(0).cpu()
            self.calls += 1
        return super().forward(x)


def test_every_kind_of_forward_state_is_rolled_back_and_masks_are_left_alone(device, mode):
    learn, clean = (toy(device, Remembers, data).to_mpt(**mode) for data in (spoilt(2), without_batch(rows(), 2)))
    assert_same(fit_in_16_bits(learn, 1), fit_in_16_bits(clean, 1))
    assert torch.equal(learn.model.total, clean.model.total) and learn.model.calls == 3


@pytest.mark.parametrize("event", ["after_backward", "before_step"])
def test_an_infinite_gradient_halves_the_scale_and_touches_nothing_else(device, event):
    learn, clean = (toy(device, data=data).to_mpt("fp16", init_scale=256) for data in (rows(16), rows(8)))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        learn.fit(1, cbs=At(event, lambda learn: learn.model[0].bias.grad.fill_(torch.inf)))
    assert_same(learn, fit_in_16_bits(clean, 1))
    assert learn.mpt.history[1].skipped == "backward" and learn.mpt.loss_scale == 128


CANCELS = [(event, CancelBatchException) for event in ("before_batch", "after_pred", "after_loss", "before_backward")]
CANCELS += [("before_step", CancelStepException)]


@pytest.mark.parametrize("order", [-20, 7, 100])
@pytest.mark.parametrize("event, cancel", CANCELS)
def test_a_cancelled_batch_is_as_if_absent(device, mode, event, cancel, order):
    learn, clean = toy(device).to_mpt(**mode), toy(device, data=without_batch(rows(), 1)).to_mpt(**mode)
    assert_same(fit_in_16_bits(learn, 1, cbs=At(event, raising(cancel), order=order)), fit_in_16_bits(clean, 1))
    assert_at_rest(learn)


@pytest.mark.parametrize("order", [-20, 100])
@pytest.mark.parametrize(
    "event, cancel",
    [("before_backward", CancelBackwardException)]
    + [(event, CancelBatchException) for event in ("after_backward", "before_step", "after_step")],
)
def test_a_late_cancel_keeps_its_gradients_as_in_fp32(device, mode, event, cancel, order):
    learners = toy(device, opt_func=SGD).to_mpt(**mode), toy(device, opt_func=SGD)
    for learn in learners:
        learn.fit(1, cbs=At(event, raising(cancel), order=order))
    assert_same(*learners, 3e-4)


def test_a_bad_batch_that_another_callback_cancels_is_still_rolled_back(device, mode):
    learn = toy(device, with_batchnorm, spoilt(1)).to_mpt(**mode)
    assert_at_rest(fit_in_16_bits(learn, 1, cbs=At("after_pred", raising(CancelBatchException))))


def test_terminate_on_nan_still_stops_a_fit(device, mode):
    learn = fit_in_16_bits(toy(device, data=spoilt(2)).to_mpt(**mode), 3, cbs=TerminateOnNaNCallback())
    assert len(learn.mpt.history) == 3
    assert_at_rest(learn)


class CountReads(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func is torch.ops.aten._local_scalar_dense.default
        return func(*args, **(kwargs or {}))


def test_one_added_wait_for_the_device_a_batch(mode, monkeypatch):
    def waits(learn):
        learn.fit(1)
        learn.dls.loaders[1] = learn.dls.valid.new([])
        with CountReads() as reads, monkeypatch.context() as patch:
            for name in ("tolist", "cpu"):  # on a CPU, the dispatcher does not see these
                patch.setattr(torch.Tensor, name, counting(getattr(torch.Tensor, name), reads))
            learn.fit(1)
        return reads.count

    def counting(method, reads):
        return lambda tensor: setattr(reads, "count", reads.count + 1) or method(tensor)

    assert waits(toy(model=with_batchnorm).to_mpt(**mode)) - waits(toy(model=with_batchnorm)) == 4


def test_a_long_fit_holds_no_more_tensors_than_a_short_one():
    counts = []

    def count(learn):
        if learn.epoch in (1, 19) and learn.iter == 3:
            gc.collect()
            # fastai's recorder keeps one tensor for each batch.
            counts.append(sum(type(o) is torch.Tensor for o in gc.get_objects()) - len(learn.recorder.losses))

    learn = toy(model=with_batchnorm, data=spoilt(1)).to_mpt("fp16", master_weights=True, init_scale=256)
    fit_in_16_bits(learn, 20, cbs=At("after_step", count, None))
    assert counts[1] <= counts[0]
