"Faults that last: a name and a cure, or an error"

import pytest
import torch
from fastai.optimizer import SGD
from fastai.torch_core import params
from torch import nn

from fastai_mpt import NonFiniteError
from support import assert_at_rest, assert_same, fit_in_16_bits, flat_weights, mlp, overflowing, rows, toy


@pytest.mark.parametrize("masters", [False, True])
def test_a_layer_that_overflows_moves_to_fp32(device, masters):
    learn = toy(device, overflowing).to_mpt("fp16", master_weights=masters, init_scale=256)
    with pytest.warns(UserWarning) as caught:
        fit_in_16_bits(learn, 6)
    (message,) = (str(warning.message) for warning in caught)
    assert "layer '1' (Linear) passed fp16's limit of 65504" in message
    assert learn.mpt.n_skipped == 0 and learn.mpt.loss_scale == 256
    assert learn.recorder.losses[-1] < learn.recorder.losses[0]
    pinned = eval("learn." + message.partition("To start that way: ")[2], {"learn": toy(device, overflowing)})
    assert fit_in_16_bits(pinned, 1).mpt.n_skipped == 0


def test_an_overflow_that_moves_on_is_followed(device):
    def model():
        layers = overflowing()
        return nn.Sequential(*layers[:2], nn.ReLU(), nn.Linear(16, 16), *layers[2:])

    learn = toy(device, model).to_mpt("fp16", init_scale=256)
    with pytest.warns(UserWarning, match="layer '1'.*as does layer '3'"):
        fit_in_16_bits(learn, 2)
    assert learn.mpt.n_skipped == 0


class Scores(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.softmax = nn.Linear(16, 16), nn.Softmax(-1)

    def forward(self, x):
        x = self.inner(x) * 500
        return self.softmax(x @ x.T / 1e6) @ x / 500


def test_an_overflow_between_layers_is_put_down_to_their_parent(device):
    learn = toy(device, lambda: mlp(Scores())).to_mpt("fp16", init_scale=16)
    with pytest.warns(UserWarning, match=r"layer '1' \(Scores\)"):
        fit_in_16_bits(learn, 2)
    assert learn.mpt.history[-1].skipped is None


def test_a_gradient_that_overflows_at_the_lowest_scale_moves_its_layer(device):
    x, y = rows()
    learn = toy(device, lambda: mlp(nn.Linear(16, 16)), (x, y * 1e7)).to_mpt("fp16", init_scale=2)
    with pytest.warns(UserWarning, match="the gradient of layer '1'"):
        fit_in_16_bits(learn, 3)
    assert learn.mpt.history[-1].skipped is None


def large_column():
    x, y = rows()
    x[:, 2] += 1e5
    return x, y


def test_a_large_input_is_named_and_handled(device):
    learn = toy(device, lambda: mlp(nn.BatchNorm1d(16)), large_column()).to_mpt("fp16", init_scale=16)
    with pytest.warns(UserWarning, match="because input 0 reaches 1e\\+05"):
        fit_in_16_bits(learn, 3)
    assert learn.mpt.history[-1].skipped is None
    assert_at_rest(learn)


@pytest.mark.parametrize("on_nonfinite, batches", [("skip", 10), ("raise", 1)])
def test_without_fix_the_error_names_the_layer_and_the_cure(device, on_nonfinite, batches):
    learn = toy(device, overflowing).to_mpt("fp16", on_nonfinite=on_nonfinite)
    with pytest.raises(NonFiniteError, match=r"(?s)layer '1' \(Linear\).*keep_fp32=\[.*'1'\]"):
        learn.fit(5)
    assert learn.mpt.n_skipped == batches


def test_raise_lets_the_scale_settle(device):
    assert (
        fit_in_16_bits(toy(device).to_mpt("fp16", on_nonfinite="raise", init_scale=2.0**20), 3).mpt.loss_scale < 2**20
    )


def test_a_loss_that_is_always_nan(device, mode):
    def broken(prediction, target):
        return (-prediction.abs() - 1).sqrt().mean()

    learn = toy(device, loss_func=broken).to_mpt(**mode)
    before, scale = flat_weights(learn), learn.mpt.loss_scale
    with pytest.raises(
        NonFiniteError, match=r"10 batches in a row.*sqrt\(\) gave NaN.* in the loss function at .*response.py"
    ):
        learn.fit(75)
    assert learn.mpt.n_skipped == 10 and learn.mpt.loss_scale == scale
    assert torch.equal(flat_weights(learn), before)


class Log(nn.Module):
    def forward(self, x):
        return x.log()


def test_a_nan_that_fp32_has_too_is_named_and_not_cured(device, mode):
    learn = toy(device, lambda: mlp(Log())).to_mpt(**mode)
    with pytest.raises(NonFiniteError, match=r"log\(\) gave NaN or infinity in layer '1' \(Log\) at .*, in fp32 too"):
        learn.fit(5)
    assert "1" not in learn.mpt.plan.keep_fp32


@pytest.mark.filterwarnings("error::UserWarning", "ignore:.*is emulated on")
def test_divergence_ends_lr_find_and_changes_nothing(device, mode):
    learn = toy(device, lambda: mlp(nn.Linear(16, 16))[:2].append(nn.Linear(16, 1)), opt_func=SGD).to_mpt(**mode)
    fit_in_16_bits(learn, 1)
    plan, before, scale = learn.mpt.plan, flat_weights(learn), learn.mpt.loss_scale
    suggestion = learn.lr_find(1e-4, 1e9, num_it=80, stop_div=False, show_plot=False)
    assert 1e-4 < suggestion.valley < 10 and len(learn.recorder.losses) < 70
    assert (learn.mpt.plan, learn.mpt.loss_scale, learn.mpt.n_skipped) == (plan, scale, 0)
    assert torch.equal(flat_weights(learn), before)


def test_lr_find_between_two_fits_leaves_no_trace(device, mode):
    def run(search):
        learn = toy(device, splitter=lambda model: [params(model[0]), params(model[2])])
        learn.to_mpt(**mode, **({"growth_interval": 3} if mode["precision"] == "fp16" else {})).freeze()
        learn.fit(1)
        if search:
            learn.lr_find(num_it=20, show_plot=False, suggest_funcs=None)
        return fit_in_16_bits(learn, 1)

    searched, plain = run(True), run(False)
    assert_same(searched, plain)
    assert searched.mpt.history == plain.mpt.history


def test_lr_find_on_a_model_that_overflows_from_the_start(device):
    learn = toy(device, overflowing).to_mpt("fp16", init_scale=256)
    with pytest.warns(UserWarning, match="now computes in fp32"):
        learn.lr_find(num_it=20, stop_div=False, show_plot=False, suggest_funcs=None)
    assert len(learn.recorder.losses) >= 15 and "1" in learn.mpt.plan.keep_fp32
