"Planning and every analysis leave no trace"

import random

import numpy as np
import pytest
from fastai.callback.core import Callback
from torch import nn

from support import assert_at_rest, assert_same, convnet, images, mlp, toy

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


def test_planning_leaves_no_trace(device):
    stock, stock_log = observed(device)
    stock.fit(2)
    learn, log = observed(device)
    learn.to_mpt("fp32", fused=False, channels_last=False).fit(2)
    assert_same(learn, stock, 1e-3 if device == "cuda" else 0)
    raced, raced_log = observed(device)
    raced.to_mpt().fit(2)
    assert log == stock_log
    assert [entry for entry in raced_log if not isinstance(entry, str)] == [e for e in log if not isinstance(e, str)]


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

    learn = toy(model=lambda: Needs(*mlp())).to_mpt("bf16")
    learn.model[0].register_forward_hook(lambda m, i, output: features.update(first=output))
    learn.fit(1)
    assert learn.mpt.plan.error is not None


def test_an_in_place_first_layer_does_not_change_the_batch():
    learners = [toy(model=lambda: nn.Sequential(nn.LeakyReLU(0.5, inplace=True), *mlp())) for _ in "ab"]
    learners[0].fit(1)
    learners[1].to_mpt("fp32", fused=False).fit(1)
    assert_same(*learners)
