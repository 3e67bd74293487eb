"A loss that is only NaN in 16 bits is computed again, and one that is NaN in fp32 too is left as fastai has it"

import math

import pytest
import torch
import torch.nn.functional as F
from fastai.callback.core import Callback
from fastai.optimizer import SGD
from torch import nn

from fastai_mpt import NonFiniteError
from support import At, assert_same, fit_in_16_bits, mlp, rows, toy, unnoticed

pytestmark = pytest.mark.filterwarnings("ignore:to_mpt")


class Perceptual(nn.Module):
    "Its features pass fp16's limit, and the gradient of an absolute value is finite whatever that is"

    def __init__(self):
        super().__init__()
        self.network = nn.Linear(1, 4).requires_grad_(False)
        nn.init.constant_(self.network.weight, 3e4)
        nn.init.zeros_(self.network.bias)

    def forward(self, output, target):
        return F.l1_loss(self.network(output + 3), self.network(target + 3)) / 3e4


@pytest.mark.parametrize("has_listener", [False, True])
def test_a_loss_that_overflows_with_finite_gradients_is_not_trained_on(device, has_listener):
    def make():
        callbacks = [At("after_batch", id, None)] if has_listener else []
        return toy(device, loss_func=Perceptual().to(device), opt_func=SGD, cbs=callbacks)

    learn, stock = fit_in_16_bits(make().to_mpt("fp16"), 2), make()
    stock.fit(2)
    assert_same(learn, stock, 2e-3)
    assert list(learn.final_record[:2]) == pytest.approx(list(stock.final_record[:2]), rel=0.01)
    assert "loss_func" in learn.mpt.plan.keep_fp32 and learn.mpt.n_skipped == 0
    with pytest.raises(NonFiniteError, match="a network in the loss function left the range of fp16"):
        make().to_mpt("fp16", on_nonfinite="raise").fit(1)


@pytest.mark.parametrize("on_nonfinite", ["fix", "raise"])
def test_a_nan_loss_of_fp32s_own_costs_one_batch_in_fp32_in_each_epoch_and_validation(device, on_nonfinite):
    def make():
        return toy(device, loss_func=lambda output, y: F.mse_loss(output, y) + output[:0].mean(), opt_func=SGD)

    learn, stock = make().to_mpt("fp16", on_nonfinite=on_nonfinite), make()
    types = []
    learn.model[0].register_forward_hook(unnoticed(lambda layer, inputs, output: types.append(output.dtype)))
    learn.fit(2)
    stock.fit(2)
    assert_same(learn, stock, 2e-3)
    assert types.count(torch.float32) == 2 * 3  # each validation has one more, to name the function
    assert learn.mpt.precision == "fp16" and learn.mpt.n_skipped == 0


class Squashing(nn.Linear):
    "It ends in `squash` itself, so that gets 16 bits although the layer's output is upcast"

    types = set()

    def __init__(self, outputs, squash):
        super().__init__(8, outputs)
        self.squash, Squashing.types = squash, set()

    def forward(self, x):
        output = self.squash(super().forward(x))
        Squashing.types.add(output.dtype)
        return output


def saturating(device, **arguments):
    "In bf16 its probabilities round to 1, but only for the rows of the validation"

    def loss(probability, target):
        return -(target * probability.log() + (1 - target) * (1 - probability).log()).mean()

    def model():
        model = nn.Sequential(Squashing(1, nn.Sequential(nn.Dropout(0.1), nn.Sigmoid())))
        nn.init.constant_(model[0].weight, 1)
        return model

    x, y = rows()
    valid = torch.cat([x[:8] / 4, torch.ones(8, 8)]), (y[:16] > 0).long()
    return toy(device, model, (x / 4, (y > 0).long()), valid, loss_func=loss, lr=1e-4, **arguments)


@pytest.mark.parametrize("has_listener", [False, True])
def test_a_validation_loss_that_only_16_bits_spoil_is_that_of_fp32(device, has_listener):
    batches = []
    callbacks = [Callback(after_batch=lambda callback: batches.append(callback.iter))] if has_listener else []
    learn = saturating(device, cbs=callbacks).to_mpt("bf16")
    learn.fit(2)
    assert torch.bfloat16 in Squashing.types
    drawn, stock = torch.rand(()), saturating(device)
    stock.fit(2)
    assert math.isfinite(stock.final_record[1]) and drawn == torch.rand(())
    assert [row[1] for row in learn.recorder.values] == pytest.approx([row[1] for row in stock.recorder.values], 0.01)
    assert len(batches) == (12 if has_listener else 0)


def test_a_callback_that_collects_predictions_gets_those_of_a_nan_loss_once():
    collected = []
    learn = toy(loss_func=lambda output, y: output[:0].mean()).to_mpt("bf16")
    learn.validate(cbs=Callback(after_pred=lambda callback: collected.append(callback.pred)))
    assert len(torch.cat(collected)) == 16 and learn.mpt.precision == "bf16"


def test_a_nan_in_one_validation_does_not_excuse_that_of_the_next():
    learn = saturating("cpu").to_mpt("bf16")
    assert math.isnan(learn.validate(dl=[(torch.full((8, 8), 99.0), torch.ones(8, 1).long())])[0])
    assert learn.validate()[0] == pytest.approx(saturating("cpu").validate()[0], rel=0.01)


def simplex_loss(output, target):
    if (output.sum(1) - 1).abs().max() > 1e-5:
        raise ValueError("the probabilities do not add up to 1")
    return -output.log().mean()


def test_a_loss_that_refuses_rounded_values_gets_fp32s():
    def make():
        return toy(model=lambda: nn.Sequential(Squashing(7, nn.Softmax(1))), loss_func=simplex_loss)

    learn, stock = make().to_mpt("bf16"), make()
    learn.fit(1)
    seen = set(Squashing.types)
    stock.fit(1)
    assert_same(learn, stock, 2e-3)
    assert seen == {torch.bfloat16, torch.float32}


@pytest.mark.parametrize("times", [1, 99])
def test_an_error_of_the_losss_own_is_raised_and_changes_no_plan(times):
    errors = [ValueError("the user's own")] * times

    def loss(output, target):
        if errors:
            raise errors.pop()
        return F.mse_loss(output, target)

    learn = toy(model=mlp, loss_func=loss).to_mpt("bf16")
    with pytest.raises(ValueError, match="^the user's own$"):
        learn.fit(1)
    assert learn.mpt.precision == "bf16"


@pytest.mark.parametrize("event", ["after_pred", "after_loss"])
def test_a_validation_loss_that_overflows_is_finite_beside_a_callback_that_sees_it_once(device, event):
    seen = []
    learn, stock = (toy(device, loss_func=Perceptual().to(device)) for _ in range(2))
    loss = learn.to_mpt("fp16").validate(cbs=Callback(**{event: lambda cb: seen.append(cb.iter)}))[0]
    assert loss == pytest.approx(stock.validate()[0], rel=1e-2) and seen == [0, 1]
