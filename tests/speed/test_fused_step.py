from functools import partial

import pytest
import torch
from fastai import optimizer
from fastai.optimizer import SGD, Adam, OptimWrapper
from fastai.torch_core import params
from torch import nn

from support import At, assert_at_rest, assert_same, convnet, fit_in_16_bits, flat_weights, images, mlp, toy

FUSABLE = {
    "Adam": Adam,
    "Adam with L2": partial(Adam, decouple_wd=False),
    "SGD": SGD,
    "SGD with momentum": partial(SGD, mom=0.9),
    "SGD with L2": partial(SGD, mom=0.9, decouple_wd=False),
}
OTHERS = {name: getattr(optimizer, name) for name in ("RMSProp", "RAdam", "QHAdam", "Larc", "Lamb", "ranger")}
OTHERS["torch"] = partial(OptimWrapper, opt=torch.optim.AdamW)


@pytest.mark.parametrize("wd_bn_bias", [False, True])
@pytest.mark.parametrize("opt_func", FUSABLE.values(), ids=FUSABLE)
def test_the_fused_step_gives_fastais_results_and_state(device, opt_func, wd_bn_bias, monkeypatch):
    def run(convert):
        learn = toy(device, convnet, images(), opt_func=opt_func, wd=0.1, wd_bn_bias=wd_bn_bias)
        learn.splitter = lambda model: [params(model[:3]), params(model[3:])]
        convert(learn)
        for freeze in (learn.freeze, learn.unfreeze, learn.freeze):
            freeze()
            learn.fit_one_cycle(1, slice(1e-3, 1e-2))
        learn.fit(1)
        return learn

    stock = run(lambda learn: None)
    monkeypatch.setattr(optimizer, "_update", None)  # which only fastai's own step needs
    assert_same(run(lambda learn: learn.to_mpt("fp32", channels_last=True)), stock, 2e-3 if device == "cuda" else 2e-4)


class Alternating(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches, self.turn = nn.ModuleList([mlp(), mlp()]), 0

    def forward(self, x):
        self.turn += 1
        return self.branches[self.turn % 2](x)


def test_weights_without_a_new_gradient_move_as_in_fastai(device):
    learners = toy(device, Alternating), toy(device, Alternating).to_mpt("fp32")
    for learn in learners:
        learn.fit(2)
    assert_same(*learners, 1e-5)


@pytest.mark.parametrize("opt_func", OTHERS.values(), ids=OTHERS)
def test_other_optimizers_take_their_own_step(device, opt_func, mode):
    stock, ours = toy(device, opt_func=opt_func), toy(device, opt_func=opt_func).to_mpt(**mode)
    start = flat_weights(stock)
    stock.fit(2)
    fit_in_16_bits(ours, 2)
    assert not ours.mpt.plan.fused
    assert (flat_weights(ours) - flat_weights(stock)).norm() < 0.1 * (flat_weights(stock) - start).norm()


def test_torchs_fused_optimizer_survives_changes_of_layout(device):
    def run(channels_last):
        learn = toy(
            device, convnet, images(), opt_func=partial(OptimWrapper, opt=torch.optim.AdamW, fused=True, eps=1e-4)
        )
        learn.fit(1)
        learn.to_mpt("fp32", channels_last=channels_last).fit(2)
        learn.to_fp32().fit(1)
        assert_at_rest(learn)
        return flat_weights(learn)

    assert_same(run(True), run(False), 1e-3)


def transpose_storage(tensor):
    tensor.data = tensor.data.t().contiguous().t()


MEDDLING = {
    "clears the state": lambda learn, weight: learn.opt.clear_state(),
    "stops the decay": lambda learn, weight: learn.opt.state[weight].update(do_wd=False),
    "restarts a count": lambda learn, weight: learn.opt.state[weight].update(step=0),
    "drops a gradient": lambda learn, weight: setattr(weight, "grad", None),
    "moves a weight to another group": lambda learn, weight: learn.opt.param_lists[1].insert(
        0, learn.opt.param_lists[0].pop()
    ),
    "lists a weight twice": lambda learn, weight: learn.opt.param_lists[0].append(weight),
    "turns a weight's memory": lambda learn, weight: transpose_storage(weight),
    "turns a gradient's memory": lambda learn, weight: transpose_storage(weight.grad),
    "turns a moment's memory": lambda learn, weight: transpose_storage(learn.opt.state[weight]["grad_avg"]),
}


@pytest.mark.filterwarnings("ignore:grad and param do not obey")
@pytest.mark.parametrize("meddle", MEDDLING.values(), ids=MEDDLING)
def test_a_callback_that_changes_the_optimizer_between_two_steps(device, meddle):
    learners = [toy(device, wd=0.5, splitter=lambda model: [params(model[0]), params(model[2])]) for _ in "ab"]
    learners[1].to_mpt("fp32")
    for learn in learners:
        learn.fit(1, [0.01, 0.03], cbs=At("before_step", lambda learn: meddle(learn, learn.model[0].weight), 2))
    assert_same(*learners, 1e-5)


def test_asking_to_fuse_another_optimizer_warns():
    with pytest.warns(UserWarning, match="takes its own step"):
        toy(opt_func=optimizer.Lamb).to_mpt(fused=True).fit(1)


def test_sparse_gradients(mode):
    data = torch.arange(32) % 10, torch.ones(32, 1)
    learners = [
        toy("cpu", lambda: nn.Sequential(nn.Embedding(10, 8, sparse=True), *mlp()), data, data, opt_func=SGD)
        for _ in "ab"
    ]
    learners[0].fit(2)
    fit_in_16_bits(learners[1].to_mpt(**mode), 2, layer=1)
    assert_same(*learners, 0.01)
