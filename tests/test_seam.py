import copy
from functools import partial

import pytest
import torch
from fastai.callback.core import Callback
from fastai.callback.fp16 import MixedPrecision
from fastai.learner import Learner
from fastai.losses import BaseLoss, CrossEntropyLossFlat, FocalLossFlat, MSELossFlat
from fastai.torch_core import TensorBase
from torch import nn

from fastai_mpt import TensorCoreCheck, ThroughputMeter
from support import At, assert_at_rest, assert_same, fit_in_16_bits, rows, toy, watch_dtypes, with_batchnorm


def names(learn):
    return sorted(type(callback).__name__ for callback in learn.cbs)


def test_a_learner_without_to_mpt_is_stock_fastai(monkeypatch):
    wrapped = toy(model=with_batchnorm, shuffle=True)
    wrapped.fit(2)
    for name, method in list(vars(Learner).items()):
        if hasattr(method, "stock"):
            monkeypatch.setattr(Learner, name, method.stock)
    stock = toy(model=with_batchnorm, shuffle=True)
    stock.fit(2)
    assert_same(wrapped, stock)
    assert vars(wrapped).keys() == vars(stock).keys() and not hasattr(wrapped, "mpt")


def test_to_fp32_undoes_everything(device, mode):
    learn, stock = fit_in_16_bits(toy(device).to_mpt(**mode), 1).to_fp32(), toy(device)
    seen = watch_dtypes(learn.model[0])
    learn.fit(1)
    stock.fit(1)
    assert seen == {torch.float32} and names(learn) == names(stock) and vars(learn).keys() == vars(stock).keys()
    assert_at_rest(learn)


@pytest.mark.parametrize("earlier", ["to_mpt", "to_fp16", "to_bf16", "to_non_native_fp16"])
def test_to_mpt_replaces_an_earlier_call(device, earlier):
    learn = getattr(toy(device), earlier)().to_mpt("bf16")
    assert names(learn) == names(toy(device).to_mpt("bf16"))
    assert isinstance(fit_in_16_bits(learn, 1).mixed_precision, MixedPrecision)


@pytest.mark.parametrize("later", ["to_fp16", "to_bf16", "to_non_native_fp16"])
def test_a_later_call_replaces_to_mpt(later):
    learn = getattr(toy().to_mpt("fp16", master_weights=True), later)()
    assert names(learn) == names(getattr(toy(), later)()) and not hasattr(learn, "mpt")


def test_a_meter_of_the_users_stays():
    learn = toy(cbs=ThroughputMeter()).to_mpt()
    assert names(learn).count("ThroughputMeter") == 1 and "ThroughputMeter" in names(learn.to_fp32())


def test_removed_cbs_and_deepcopy_keep_it_working(mode):
    learn = fit_in_16_bits(toy().to_mpt(**mode), 1)
    before = names(learn)
    with learn.removed_cbs(learn.mpt):
        learn.fit(1)
    assert names(learn) == before
    assert_same(fit_in_16_bits(copy.deepcopy(learn), 1), fit_in_16_bits(learn, 1))


def test_one_batch_outside_a_fit(mode):
    learn = fit_in_16_bits(toy().to_mpt(**mode), 1)
    seen, learn.training = watch_dtypes(learn.model[0]), True
    with learn.removed_cbs(learn.recorder):
        learn.one_batch(0, learn.dls.one_batch())
    assert seen == {learn.mpt.plan.dtype}
    assert_at_rest(learn)


@pytest.mark.parametrize("cbs", [None, TensorCoreCheck])
def test_lazy_layers(device, cbs):
    learn = toy(device, lambda: nn.Sequential(nn.LazyLinear(16), nn.Tanh(), nn.LazyLinear(1))).to_mpt("bf16")
    assert_at_rest(fit_in_16_bits(learn, 1, cbs=cbs and cbs()))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_model():
    learn = toy(model=lambda: torch.jit.script(with_batchnorm())).to_mpt("bf16")
    learn.fit(8)
    assert learn.recorder.losses[-1] < learn.recorder.losses[0] and 0 < learn.mpt.plan.error < 0.02
    assert learn.mpt.precision == "bf16"


def test_every_kind_of_callback_gets_its_events_in_fastais_order():
    def events(convert):
        seen = []

        class Early(Callback):
            order = -5

            def after_pred(self):
                seen.append("method")

        class Everything(Callback):
            def __call__(self, event):
                seen.append(event)

        convert(toy(cbs=[Callback(after_pred=lambda cb: seen.append("function")), Everything(), Early()])).fit(1)
        return seen

    assert events(lambda learn: learn.to_mpt()) == events(lambda learn: learn)


class Marked(nn.MSELoss):
    pass


@pytest.mark.parametrize(
    "loss, classes, kind",
    [
        (MSELossFlat, False, torch.Tensor),
        (partial(CrossEntropyLossFlat, axis=1), True, torch.Tensor),
        (partial(FocalLossFlat, axis=1), True, torch.Tensor),
        (partial(BaseLoss, Marked, is_2d=False), False, TensorBase),
    ],
)
def test_only_fastais_own_losses_train_on_plain_tensors_and_give_the_same_numbers(loss, classes, kind):
    x, y = rows()
    data = (x, (x[:, :4] > 0).long()) if classes else (x, y)

    def model():
        return nn.Sequential(nn.Linear(8, 12), nn.Unflatten(1, (3, 4))) if classes else nn.Linear(8, 1)

    kinds = set()
    stock, ours = (toy(model=model, data=data, valid=data, loss_func=loss()) for _ in range(2))
    stock.fit(1)
    ours.to_mpt("fp32", fused=False).fit(1, cbs=At("after_loss", lambda learn: kinds.add(type(learn.loss)), None))
    assert_same(ours, stock)
    assert kinds == {kind}
    assert type(ours.get_preds(with_loss=True)[2]) is type(stock.get_preds(with_loss=True)[2])
    assert type(ours.loss_func(ours.model(x), data[1])) is TensorBase


def test_float64_targets_are_narrowed_as_in_fastai():
    x, y = rows()
    stock, ours = (toy(data=(x, y.double()), loss_func=BaseLoss(nn.HuberLoss, is_2d=False)) for _ in range(2))
    stock.fit(1)
    ours.to_mpt("fp32", fused=False).fit(1)
    assert_same(ours, stock)
