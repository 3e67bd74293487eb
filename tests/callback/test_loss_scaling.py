import re

import pytest
import torch
from fastai.callback.training import GradientAccumulation
from fastai.optimizer import SGD
from torch import nn

from fastai_mpt import LossScaling, NonFiniteError
from support import At, assert_same, fit_in_16_bits, flat_weights, rows, toy


def test_scaling_rescues_gradients_that_would_underflow(device):
    def movement(**scale):
        learn = toy(device, opt_func=SGD, loss_func=lambda p, t: 1e-8 * nn.functional.mse_loss(p, t))
        before = flat_weights(learn)[:128]
        return (flat_weights(fit_in_16_bits(learn.to_mpt("fp16", **scale), 1, lr=1e6))[:128] - before).norm()

    assert movement(loss_scale=1) == 0 and movement() > 0.001


def test_the_scale_settles_and_lasts_across_fits(device):
    learn = fit_in_16_bits(toy(device).to_mpt("fp16", init_scale=2.0**22), 4)
    settled, skipped = learn.mpt.loss_scale, learn.mpt.n_skipped
    assert skipped == 0 and 2**8 <= settled < 2**16
    learn.fit(1)
    assert learn.mpt.history[16] == (settled, None) and learn.mpt.n_skipped == skipped
    assert len(learn.mpt.plot_scale().lines[0].get_ydata()) == 20


def test_growth_stops_at_the_ceiling(device):
    learn = toy(device).to_mpt("fp16").add_cb(LossScaling(init_scale=4, growth_interval=2, max_scale=16))
    assert [step.scale for step in fit_in_16_bits(learn, 2).mpt.history] == [4, 4, 8, 8, 16, 16, 16, 16]


@pytest.mark.parametrize("scale, batches, final", [({"init_scale": 8}, 10, 8), ({"loss_scale": 8}, 10, 8)])
def test_gradients_that_are_never_finite_end_the_fit(device, scale, batches, final):
    learn = toy(device).to_mpt("fp16", **scale)
    with pytest.raises(NonFiniteError, match="gradients were not finite"):
        learn.fit(9, cbs=At("after_backward", lambda learn: learn.model[0].bias.grad.fill_(torch.inf), None))
    assert (learn.mpt.n_skipped, learn.mpt.loss_scale) == (batches, final)


def test_no_scaled_gradient_outlives_a_fit(device, mode):
    def run(learn):
        learn.fit(1, cbs=GradientAccumulation(16))
        learn.to_fp32().fit(1)
        return flat_weights(learn)

    learners = [toy(device, data=rows(24), opt_func=SGD) for _ in "ab"]
    assert_same(run(learners[0].to_mpt(**mode)), run(learners[1]), 1e-3)


def test_accumulation_equals_a_larger_batch_while_the_scale_changes(device, mode):
    mode |= {"growth_interval": 5, "init_scale": 16} if mode["precision"] == "fp16" else {}
    small, large = toy(device, bs=1, opt_func=SGD, cbs=GradientAccumulation(8)), toy(device, opt_func=SGD)
    assert_same(fit_in_16_bits(small.to_mpt(**mode), 1), fit_in_16_bits(large.to_mpt(**mode), 1), 1e-3)


@pytest.mark.parametrize("ceiling", [1024, 2.0**20])
def test_the_advice_for_max_loss_scale_runs_as_pasted(ceiling):
    with pytest.raises((TypeError, ValueError)) as refusal:
        toy().to_mpt("fp16", max_loss_scale=ceiling)
    assert eval(re.search(r"LossScaling\(.*\)", str(refusal.value))[0]).max_scale == ceiling
