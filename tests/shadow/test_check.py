"A fast path that disagrees with fp32 is mended, dropped or named"

import itertools
import warnings

import pytest
import torch
from fastai.optimizer import SGD
from torch import nn
from torchvision.models import resnet50

from fastai_mpt.core.hardware import gpu_named
from support import NATIVE, assert_same, convnet, fit_in_16_bits, flat_weights, images, mlp, on, pinned, rows, toy


class OnlyFp32(nn.Module):
    def forward(self, x):
        return torch.lerp(x, torch.zeros(16), torch.full((16,), 0.5))  # refuses mixed types


def test_a_layer_without_a_16_bit_kernel_stays_in_fp32():
    learn = fit_in_16_bits(toy(model=lambda: mlp(OnlyFp32())).to_mpt("bf16"), 1)
    assert "in bf16, the model fails" in learn.mpt.plan.fp32_layers["1"]


class Spoil(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, spoil):
        ctx.spoil = spoil
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return ctx.spoil(gradient), None


class Buggy(nn.Module):
    "Passes its input on, and spoils the gradient if `when(x)`"

    def __init__(self, when, spoil=lambda gradient: -gradient):
        super().__init__()
        self.when, self.spoil = when, spoil

    def forward(self, x):
        return Spoil.apply(x, self.spoil if self.when(x) else lambda gradient: gradient)


@pytest.mark.parametrize("spoil", [lambda g: -g, lambda g: g * torch.nan, lambda g: g @ torch.eye(g.shape[-1])])
def test_a_gradient_that_is_wrong_in_16_bits_keeps_its_layer_in_fp32(spoil):
    def make():
        return toy(model=lambda: mlp(Buggy(lambda x: x.dtype == torch.bfloat16, spoil)), opt_func=SGD)

    learn, stock = fit_in_16_bits(make().to_mpt("bf16"), 2), make()
    stock.fit(2)
    assert_same(learn, stock, 1e-3)
    assert "gradients of layer '1'" in learn.mpt.plan.fp32_layers["1"] and learn.mpt.n_skipped == 0


def test_a_gradient_that_is_wrong_in_channels_last_takes_the_layout_away():
    learn = toy("cpu", lambda: convnet().insert(1, Buggy(lambda x: not x.is_contiguous())), images()).to_mpt("bf16")
    fit_in_16_bits(learn, 1, layer=4)
    assert not learn.mpt.plan.channels_last and "1" not in learn.mpt.plan.keep_fp32


class Waves(nn.Module):
    def forward(self, x):
        return ((x + 3000) @ torch.eye(8)).sin()


@pytest.mark.parametrize("precision", ["auto", "bf16"])
def test_a_module_without_weights_can_be_blamed(precision):
    learn = on(NATIVE, toy(model=lambda: nn.Sequential(Waves(), *mlp())), precision)
    learn.fit(1)
    assert learn.mpt.precision == "bf16" and "0" in learn.mpt.plan.keep_fp32 and learn.mpt.plan.error < 0.02


def cancelling():
    "The difference of two large numbers, in the layer that does most of the work"
    layers = nn.Sequential(nn.Linear(8, 64, bias=False), nn.Linear(64, 1))
    layers[0].weight.data -= layers[0].weight.data.mean(1, keepdim=True)
    data = rows()[0] + 3000, rows()[1]
    return toy("cpu", lambda: layers, data, data, lr=1e-9)


def test_rounding_that_is_spread_over_a_fresh_deep_network_is_no_objection():
    data = rows(8, (3, 33, 33))[0], torch.arange(8) % 2
    learn = on(NATIVE, toy("cpu", lambda: resnet50(num_classes=2), data, data, loss_func=nn.CrossEntropyLoss()))
    learn.dls.loaders[1] = learn.dls.valid.new([])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "to_mpt")
        learn.fit(1)
    assert learn.mpt.precision == "bf16" and learn.mpt.plan.error > 0.15 and len(learn.mpt.plan.keep_fp32) <= 2


class Late(nn.Linear):
    "Fails in 16 bits on a branch that few batches take"

    def forward(self, x):
        picked = (x[:, 0] > 50).nonzero()[:, 0]
        return x.index_add(0, picked, super().forward(x[picked])) if len(picked) else x


def test_a_branch_that_first_fails_in_a_later_batch_is_mended_without_losing_it():
    x, y = rows()
    x[23, 0] = 60
    learn, kept = (
        toy(model=lambda: nn.Sequential(nn.BatchNorm1d(8, momentum=0.5).eval(), Late(8, 8), *mlp())[1:], data=(x, y))
        for _ in "ab"
    )
    with pytest.warns(UserWarning, match=r"(?s)the model fails.*index_add.*keep_fp32=\[.*'1'") as caught:
        fit_in_16_bits(learn.to_mpt("bf16"), 1, layer=2)
    assert_same(flat_weights(learn), flat_weights(fit_in_16_bits(pinned(str(caught[-1].message), kept), 1, layer=2)))


@pytest.mark.parametrize("precision", ["auto", "bf16"])
def test_a_layer_that_spoils_the_batch_moves_whatever_it_costs(precision):
    learn = on(NATIVE, cancelling(), precision)
    learn.fit(1)
    assert "0" in learn.mpt.plan.keep_fp32 and (learn.mpt.plan.error or 0) < 0.02


def test_an_error_in_a_later_backward_pass_is_mended_without_losing_the_batch():
    def make():
        buggy = Buggy(lambda x: next(calls) >= 4, lambda gradient: gradient @ torch.eye(16))
        return toy(model=lambda: mlp(buggy), opt_func=SGD)

    calls, stock = itertools.count(), make()
    with pytest.warns(UserWarning, match="(?s)a batch failed.*the backward pass fails"):
        learn = fit_in_16_bits(make().to_mpt("bf16"), 1)
    stock.fit(1)
    assert_same(learn, stock, 1e-3)


@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_a_hand_written_backward_that_clips_gets_no_loss_scale(precision):
    def make():
        return toy(model=lambda: mlp(Buggy(lambda x: True, lambda gradient: gradient.clamp(-1, 1))), opt_func=SGD)

    learn, stock = on(gpu_named("V100"), make(), precision), make()
    with warnings.catch_warnings(record=True):
        learn.fit(2)
    stock.fit(2)
    assert_same(learn, stock, 1e-5)
    assert learn.mpt.precision == "fp32" and "would see fp16's loss scale" in learn.mpt.plan.reasons["precision"]
