import itertools
from dataclasses import replace

import pytest
import torch
from fastai.callback.core import Callback
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from fastai_mpt.core.hardware import describe_cpu, gpu_named
from support import NATIVE, fit_in_16_bits, mlp, on, overflowing, rows, toy, watch_dtypes


def deep(sensitive):
    "Narrow layers between wide ones; the `sensitive` one adds an offset that the next takes off again"
    layers = [layer for _ in range(3) for layer in (nn.Linear(8, 256), nn.Linear(256, 8), nn.Linear(8, 8), Shift())]
    model = nn.Sequential(*layers, nn.Linear(8, 4))
    for layer in model:
        if isinstance(layer, nn.Linear):
            nn.init.orthogonal_(layer.weight)
            nn.init.zeros_(layer.bias)
    for index in (0, 4, 8):
        model[index + 1].weight.data = model[index].weight.data.T.contiguous()
    if sensitive is not None:
        make_sensitive(model, sensitive)
    return model


def make_sensitive(model, index):
    model[index].bias.data += 100
    model[index + 1].offset = 100


class Shift(nn.Module):
    offset = 0

    def forward(self, x):
        return x - self.offset


def classifier(device, sensitive):
    data = rows(64)[0], torch.arange(64) % 4
    return toy(device, lambda: deep(sensitive), data, data, bs=32, loss_func=nn.CrossEntropyLoss())


def error_against_export(learn):
    predictions = learn.get_preds()[0]
    exact = learn.model(rows(64)[0].to(learn.dls.device)).detach().cpu()
    return (predictions - exact).norm() / (exact - exact.mean(0)).norm()


@pytest.mark.parametrize("sensitive", [None, 2, 6, 10])
def test_the_layer_that_causes_the_error_is_found_wherever_it_is(device, sensitive):
    learn = fit_in_16_bits(classifier(device, sensitive).to_mpt("bf16"), 1, 1e-4)
    assert learn.mpt.plan.keep_fp32 == (() if sensitive is None else (str(sensitive),))
    assert 0 < error_against_export(learn) < 0.02


def test_a_layer_that_became_sensitive_is_found_before_predicting(device):
    learn = fit_in_16_bits(classifier(device, None).to_mpt("bf16"), 1, 1e-4)
    make_sensitive(learn.model, 6)
    assert error_against_export(learn) < 0.02 and "6" in learn.mpt.prediction_plan.fp32_layers
    assert not learn.mpt.plan.keep_fp32


def test_regression_keeps_the_resolution_of_fp32(device, mode):
    x, y = rows(148)
    learn = fit_in_16_bits(toy(device, data=(x, y + 10), valid=(x, y + 10), bs=37).to_mpt(**mode), 15, 0.05)
    predictions = learn.get_preds()[0]
    assert predictions.mean() > 8 and len(predictions.unique()) > 140


BOTH_TYPES = describe_cpu("a CPU with both types", {"amx_bf16", "amx_fp16"})


def fragile(depth):
    "Every layer rounds a little, and those behind it magnify that"
    blocks = [layer for _ in range(depth) for layer in (nn.Linear(32, 32), nn.BatchNorm1d(32), nn.ReLU())]
    return nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), *blocks, nn.Linear(32, 4))


def magnifying(depth):
    data = rows(128)[0] + 5, torch.arange(128) % 4
    return toy("cpu", lambda: fragile(depth), data, data, bs=32, loss_func=nn.CrossEntropyLoss(), lr=1e-4)


def test_auto_takes_fp16_where_bf16_is_off_in_every_layer():
    learn = on(BOTH_TYPES, magnifying(12))
    seen = watch_dtypes(learn.model[3])
    learn.fit(1)
    assert (learn.mpt.precision, learn.mpt.plan.source("precision")) == ("fp16", "forced")
    assert learn.mpt.plan.error < 0.1 and learn.mpt.loss_scale > 1 and seen >= {torch.bfloat16, torch.float16}
    assert len(learn.recorder.losses) == learn.model[1].num_batches_tracked == 4


def test_a_named_type_stays_and_without_fp16_auto_moves_the_first_layers():
    named = fit_in_16_bits(on(BOTH_TYPES, magnifying(24), "bf16"), 1, layer=3)
    assert named.mpt.plan.error > 0.3 and not named.mpt.plan.keep_fp32
    auto = on(NATIVE, magnifying(24))
    nn.init.uniform_(auto.model[1].weight, 0.99, 1.01)  # as if it were pretrained
    auto.fit(1)
    assert auto.mpt.precision == "bf16" and auto.mpt.plan.keep_fp32[0] == "0" and auto.mpt.plan.error < 0.3


def test_a_network_that_trains_from_scratch_stays_in_bf16_in_later_fits_and_after_loading():
    learn, resumed = on(NATIVE, magnifying(24)), on(NATIVE, magnifying(24))
    learn.fit(1)
    learn.save("scratch")
    for each in (learn, resumed.load("scratch")):
        each.fit(1)
        assert each.mpt.precision == "bf16" and each.mpt.plan.error > 0.3 and not each.mpt.plan.keep_fp32


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(16, 2)

    def forward(self, x):
        return x + self.rnn(x[None])[0][0].mean()


@pytest.mark.parametrize("gpu, precision", [("RTX 3090", "bf16"), ("V100", "fp16")])
def test_auto_takes_bf16_where_fp16_would_keep_too_much_in_fp32(gpu, precision):
    learn = on(gpu_named(gpu), toy(model=lambda: overflowing().insert(3, Recurrent())))  # an RNN starts in fp16
    with pytest.warns(UserWarning, match="layer '1'.*65504"):
        learn.fit(1)
    assert (learn.mpt.precision, learn.mpt.n_skipped) == (precision, 0)
    assert ("1" in learn.mpt.plan.keep_fp32, "3.rnn" in learn.mpt.plan.keep_fp32) == (gpu == "V100", gpu != "V100")


def distances(x, centres):
    return 2 * x @ centres.t() - x.pow(2).sum(-1, keepdim=True) - centres.pow(2).sum(1)


class Nearest(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.centres, self.function = nn.Parameter(torch.randn(4, 8) + 30), function

    def forward(self, x):
        return self.function(x, self.centres)


HIDDEN = {
    "scripted module": lambda: torch.jit.script(Nearest(distances)),
    "traced module": lambda: torch.jit.trace(Nearest(distances), torch.ones(2, 8)),
    "scripted function": lambda: Nearest(torch.jit.script(distances)),
    "vmap": lambda: Nearest(torch.vmap(distances, in_dims=(0, None))),
    "func.jvp": lambda: Nearest(lambda x, c: torch.func.jvp(lambda x: distances(x, c), (x,), (x,))[0]),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore:to_mpt")
@pytest.mark.parametrize("form", HIDDEN)
def test_what_python_cannot_see_is_still_compared(form):
    data = rows(64)[0] + 30, torch.arange(64) % 4
    learn = toy("cpu", lambda: nn.Sequential(HIDDEN[form]()), data, data, loss_func=nn.CrossEntropyLoss(), lr=1e-5)
    learn.to_mpt("bf16").fit(1)
    exact = learn.model(data[0]).detach()
    assert (learn.get_preds()[0] - exact).norm() < 0.02 * (exact - exact.mean(0)).norm()


@pytest.mark.parametrize("name", ["mobilenetv3_small_050", "ghostnet_050"])
def test_no_layer_stays_in_fp32_when_that_barely_moves_the_error(name):
    timm = pytest.importorskip("timm")
    data = rows(24, (3, 32, 32))[0], torch.arange(24) % 4
    learn = toy("cpu", lambda: timm.create_model(name, num_classes=4), data, data, loss_func=nn.CrossEntropyLoss())
    fit_in_16_bits(learn.to_mpt("bf16"), 1, 1e-4, layer="conv_stem")
    learn.validate()  # a layer that has moved is judged by the next batch
    assert not [layer for layer in learn.mpt.plan.keep_fp32 + learn.mpt.prediction_plan.keep_fp32 if "gate" in layer]


def test_layers_that_did_not_help_training_are_still_tried_for_predictions():
    def model():
        return mlp(*(layer for _ in range(24) for layer in (nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Tanh())))

    def kept_in_predictions(did_not_help):
        learn = toy("cpu", model, rows(320), bs=16).to_mpt("bf16")
        learn.fit(1, 1e-6, cbs=Callback(before_validate=lambda cb: give_up(cb.learn.mpt.plans, did_not_help)))
        return learn.mpt.prediction_plan.keep_fp32 + learn.mpt.prediction_plan.did_not_help

    def give_up(plans, layers):
        plans.plan = replace(plans.plan, did_not_help=layers)

    tried = kept_in_predictions(())
    assert "0" in tried and kept_in_predictions(tuple(map(str, range(76)))) == tried


def test_cudnns_own_dropout_is_not_taken_for_rounding():
    "As in cuDNN, these masks come from a state that torch's generator does not show"

    class OwnMasks(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(next(seeds))
                return op(*args, **(kwargs or {}))

    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.GRU(16, 16, num_layers=2, dropout=0.5)

        def forward(self, x):
            with OwnMasks():
                return self.rnn(x[None])[0][0]

    seeds = itertools.count()
    learn = fit_in_16_bits(toy(model=lambda: mlp(Reader())).to_mpt("bf16"), 1)
    assert learn.mpt.plan.keep_fp32 == ("3",) and learn.mpt.plan.error < 0.02
