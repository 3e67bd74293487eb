import pytest
import torch
from torch import nn

from support import fit_in_16_bits, rows, toy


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
