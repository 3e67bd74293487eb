"An analysis runs the real step, and leaves no trace"

import random

import numpy as np
import pytest
import torch
from fastai.callback.all import CSVLogger, GradientAccumulation, MixUp, SaveModelCallback
from fastai.callback.core import Callback
from fastai.losses import CrossEntropyLossFlat
from torch import nn

from support import assert_at_rest, assert_same, convnet, images, mlp, rows, snapshot, toy

ANALYSES = {
    "check_shapes": lambda learn: learn.check_shapes(measure=True),
    "check_numerics": lambda learn: learn.check_numerics(),
    "mpt_compare": lambda learn: learn.mpt_compare(rounds=1, emulated=True),
    "bs_find": lambda learn: learn.bs_find(max_bs=8),
    "mpt_report": lambda learn: learn.mpt_report(),
}


def observed(device):
    "A Learner whose run depends on every random stream, and a log of what its hooks and callbacks saw"
    log = []

    class Logs(Callback):
        def __call__(self, event):
            log.append(event)

    def model():
        model = convnet().insert(3, nn.Dropout(0.2))
        model[0].register_forward_hook(lambda *call: log.append((random.random(), np.random.rand())))
        model[4].register_full_backward_hook(lambda *call: log.append("backward"))
        model[0].weight.register_hook(lambda gradient: log.append("gradient"))
        return model

    return toy(device, model, images(), shuffle=True, cbs=Logs()), log


@pytest.mark.parametrize("use_mpt", [False, True])
@pytest.mark.parametrize("analysis", ANALYSES.values(), ids=ANALYSES)
def test_an_analysis_leaves_no_trace(device, analysis, use_mpt):
    def run(analyse):
        learn, log = observed(device)
        (learn.to_mpt("bf16") if use_mpt else learn).fit(1)
        analyse(learn)
        assert not any(module.training for module in learn.model.modules())
        learn.fit(1)
        assert_at_rest(learn)
        return learn, log

    (learn, log), (untouched, expected) = run(analysis), run(lambda learn: None)
    assert_same(learn, untouched, 1e-2 if device == "cuda" else 0)
    assert log == expected


def test_a_hook_that_the_model_needs_keeps_working():
    features = {}

    class Needs(nn.Sequential):
        def forward(self, x):
            return super().forward(x) + features.pop("first").mean()

    learn = toy(model=lambda: Needs(*mlp()))
    learn.model[0].register_forward_hook(lambda m, i, output: features.update(first=output))
    assert learn.check_numerics("bf16").layers[0].error > 0


def test_an_in_place_first_layer_does_not_change_the_batch():
    learn = toy(model=lambda: nn.Sequential(nn.LeakyReLU(0.5, inplace=True), *mlp()))
    assert learn.mpt_compare(1).setups[3].output_error == 0


def test_the_losses_are_those_of_the_users_fit_and_nothing_is_written(tmp_path):
    class Penalty(Callback):
        def after_loss(self):
            self.learn.loss_grad = self.loss_grad + 5
            self.learn.loss = self.loss_grad.clone()

        def after_epoch(self):
            (tmp_path / "log").touch()

        def after_fit(self):
            self.learn.save("last")

    def make():
        return toy(cbs=[Penalty(), GradientAccumulation(16), CSVLogger(), SaveModelCallback()])

    comparison = make().mpt_compare(1, steps=4, lr=0.02)
    assert not list(tmp_path.iterdir())
    stock = make()
    stock.fit(1, 0.02)
    assert comparison.losses["fp32"] == pytest.approx([float(loss) for loss in stock.recorder.losses])
    assert comparison.scores["fp32"]["valid_loss"] == pytest.approx(stock.final_record[1])


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
@pytest.mark.parametrize("analysis", ANALYSES.values(), ids=ANALYSES)
def test_an_error_in_the_middle_of_a_step_leaves_no_trace(analysis, error):
    class Fails(Callback):
        is_armed = False

        def before_step(self):
            if self.is_armed:
                raise error("in a step")

    data = rows()[0], torch.arange(32) % 2
    learn = toy("cpu", lambda: mlp(nn.BatchNorm1d(16)).append(nn.Linear(1, 2)), data, data, cbs=[MixUp(), Fails()])
    learn.loss_func = CrossEntropyLossFlat()
    learn.to_mpt("bf16", master_weights=True).fit(1)
    before, attributes, callbacks, drawn = snapshot(learn), dict(vars(learn)), list(learn.cbs), torch.get_rng_state()
    Fails.is_armed = True
    with pytest.raises(error):
        analysis(learn)
    assert_same(snapshot(learn), before)
    assert_at_rest(learn)
    assert vars(learn).keys() == attributes.keys() and all(vars(learn)[k] is v for k, v in attributes.items())
    assert list(learn.cbs) == callbacks and len(learn.mpt.history) == 4
    assert torch.equal(torch.get_rng_state(), drawn) and learn.loss_func.reduction == "mean"
