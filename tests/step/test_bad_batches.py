"Bad batches, and what the step makes of them"

import gc
import warnings
from functools import partial

import pytest
import torch
from fastai.callback.core import CancelBackwardException, CancelBatchException, CancelStepException
from fastai.callback.tracker import TerminateOnNaNCallback
from fastai.callback.training import GradientAccumulation, GradientClip
from fastai.optimizer import SGD, Adam
from torch import nn

from support import (
    At,
    assert_at_rest,
    assert_same,
    fit_in_16_bits,
    flat_weights,
    mlp,
    raising,
    rows,
    toy,
    with_batchnorm,
    without_batch,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*batches were skipped")


def with_nan(batch, part=0, value=torch.nan, n=32):
    data = rows(n)
    data[part][8 * batch + 1, 0] = value
    return data


@pytest.mark.parametrize("batch, part, value", [(0, 0, torch.nan), (1, 0, torch.inf), (3, 1, torch.nan)])
def test_a_bad_batch_leaves_no_trace(device, mode, batch, part, value):
    learn = toy(device, with_batchnorm, with_nan(batch, part, value)).to_mpt(**mode)
    clean = toy(device, with_batchnorm, without_batch(rows(), batch)).to_mpt(**mode)
    with pytest.warns(
        UserWarning, match=f"1 of 4 batches were skipped.*epoch 1.*{['input', 'target'][part]} tensor 0 of the batch"
    ):
        fit_in_16_bits(learn, 2)
    clean.fit(2)
    assert_same(learn, clean)
    assert learn.recorder.losses == clean.recorder.losses and learn.recorder.values == clean.recorder.values
    assert learn.mpt.n_skipped == 2 and learn.mpt.loss_scale == clean.mpt.loss_scale


@pytest.mark.parametrize("batch", [1, 2])
def test_a_bad_batch_stays_out_of_an_accumulation_window(device, mode, batch):
    learners = [
        toy(device, data=data, cbs=GradientAccumulation(24)).to_mpt(**mode)
        for data in (with_nan(batch, n=56), without_batch(rows(56), batch))
    ]
    assert_same(*(fit_in_16_bits(learn, 1) for learn in learners))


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
    learn, clean = (toy(device, Remembers, data).to_mpt(**mode) for data in (with_nan(2), without_batch(rows(), 2)))
    assert_same(fit_in_16_bits(learn, 1), fit_in_16_bits(clean, 1))
    assert torch.equal(learn.model.total, clean.model.total) and learn.model.calls == 3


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
    learn = toy(device, with_batchnorm, with_nan(1)).to_mpt(**mode)
    assert_at_rest(fit_in_16_bits(learn, 1, cbs=At("after_pred", raising(CancelBatchException))))


def test_terminate_on_nan_still_stops_a_fit(device, mode):
    learn = fit_in_16_bits(toy(device, data=with_nan(2)).to_mpt(**mode), 3, cbs=TerminateOnNaNCallback())
    assert len(learn.mpt.history) == 3
    assert_at_rest(learn)


def test_a_long_fit_holds_no_more_tensors_than_a_short_one():
    counts = []

    def count(learn):
        if learn.epoch in (1, 19) and learn.iter == 3:
            gc.collect()
            # fastai's recorder keeps one tensor for each batch.
            counts.append(sum(type(o) is torch.Tensor for o in gc.get_objects()) - len(learn.recorder.losses))

    learn = toy(model=with_batchnorm, data=with_nan(1)).to_mpt("fp16", master_weights=True, init_scale=256)
    fit_in_16_bits(learn, 20, cbs=At("after_step", count, None))
    assert counts[1] <= counts[0]


@pytest.mark.parametrize("batch", [0, 2])
@pytest.mark.parametrize("cbs", [list, lambda: [GradientAccumulation(16)], lambda: [At("after_pred", is_finite, None)]])
def test_an_outlier_that_fp32_trains_on_is_trained_on(device, batch, cbs):
    x, y = rows()
    x[8 * batch : 8 * batch + 8] *= 1e6
    learn, stock = (toy(device, with_batchnorm, (x, y), opt_func=SGD) for _ in "ab")
    with pytest.warns(UserWarning, match="layer '0'.*because input 0 reaches"):
        learn.to_mpt("fp16").fit(3, cbs=cbs())
    stock.fit(3, cbs=cbs())
    assert_same(flat_weights(learn), flat_weights(stock), 1e-3)
    assert learn.mpt.n_skipped == 0 and learn.model[1].num_batches_tracked == 12
    assert_same(*(torch.stack(each.recorder.losses) for each in (learn, stock)), 0.01)


def is_finite(learn):
    assert learn.pred.isfinite().all()


@pytest.mark.parametrize("event", ["after_backward", "before_step"])
def test_a_gradient_that_a_callback_spoils_never_reaches_the_weights(device, event):
    learn, clean = (toy(device, data=data).to_mpt("fp16", init_scale=256) for data in (rows(16), rows(8)))
    learn.fit(1, cbs=At(event, lambda learn: learn.model[0].bias.grad.fill_(torch.inf)))
    assert_same(learn, fit_in_16_bits(clean, 1))
    assert learn.mpt.history[1].skipped == "backward" and learn.mpt.loss_scale == 256


@pytest.mark.parametrize(
    "opt_func, batch",
    [(Adam, 1), (Adam, 5), (SGD, 2), (partial(SGD, mom=0.9), 1), (partial(SGD, decouple_wd=False), 5)],
)
def test_a_alone_step_drops_a_batch_as_one_that_is_listened_does(device, mode, opt_func, batch):
    def run(data, *cbs):
        learn = toy(device, lambda: mlp(nn.BatchNorm1d(16)), data, opt_func=opt_func, wd=0.1, cbs=GradientClip(0.5))
        learn.to_mpt(**mode).fit_one_cycle(2, cbs=list(cbs))
        return learn

    alone, listened = run(with_nan(batch, n=48)), run(with_nan(batch, n=48), At("after_pred", id, None))
    assert_same(alone, listened, 1e-6)
    assert alone.recorder.losses == listened.recorder.losses and alone.recorder.lrs == listened.recorder.lrs
    assert alone.mpt.n_skipped == 2 and len(alone.recorder.losses) == 10


def test_each_fit_warns_of_its_skipped_batch_although_python_hides_repeats():
    x, y = rows()
    x[9] = torch.nan
    learn = toy(data=(x, y)).to_mpt("fp32")
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("default")
        for _ in range(2):
            learn.fit(1)
    assert [warning.filename for warning in said if "skipped" in str(warning.message)] == [__file__] * 2
