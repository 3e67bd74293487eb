import pytest
import torch
from fastai.layers import Lambda
from torch import nn

from support import fit_in_16_bits, mlp, overflowing, rows, toy


def test_an_overflow_is_found_and_the_suggestion_cures_it(device):
    learn = toy(device, overflowing)
    report = learn.check_numerics()
    layers = {row.layer: row for row in report.layers}
    assert layers["1"].headroom < 1 < layers["0"].headroom and 0 < layers["0"].error < 0.01
    assert "overflow" in str(report) and "1" in report.keep_fp32 and "0" not in report.keep_fp32
    assert fit_in_16_bits(learn.to_mpt("fp16", keep_fp32=report.keep_fp32, init_scale=64), 1).mpt.n_skipped == 0
    assert "1" not in toy(device, overflowing).check_numerics("bf16").keep_fp32


def test_underflow_depends_on_the_current_scale(device):
    def lost(*args, **kwargs):
        learn = toy(device, loss_func=lambda p, t: 1e-7 * nn.functional.mse_loss(p, t)).to_mpt(*args, **kwargs)
        return learn.check_numerics().layers[0].underflow

    assert lost("fp16", loss_scale=1) > 0.95 and lost("fp16") < 0.05 and lost("bf16") == 0


def test_the_plot_shows_every_gradient_before_and_after_scaling():
    report = toy().check_numerics("fp16", loss_scale=1024)
    before, after = report.plot().containers
    assert sum(report.exponents.values()) == 8 * 17
    assert after[0].get_x() - before[0].get_x() == 10


def test_fp32_is_refused():
    with pytest.raises(ValueError, match="'fp16', 'bf16'"):
        toy().check_numerics("fp32")


@pytest.mark.parametrize("factor, words", [(1e3, "overflow at this scale"), (1e-12, "room to grow")])
def test_a_poor_scale_gets_advice(factor, words):
    assert words in toy(loss_func=lambda p, t: factor * nn.functional.mse_loss(p, t)).check_numerics().notes[0]


def test_layers_inside_a_transformer_are_measured():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    report = toy(
        model=lambda: nn.Sequential(nn.Unflatten(1, (1, 8)), layer, nn.Flatten(), nn.Linear(8, 1))
    ).check_numerics()
    assert all(row.error is not None for row in report.layers) and len(report.layers) > 4


def with_nan_weights():
    model = mlp()
    model[2].weight.data[0, 0] = torch.nan
    return model


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize(
    "arguments, words",
    [
        ({"model": lambda: mlp(Lambda(torch.log))}, "layer '1' (Lambda)"),
        ({"model": lambda: mlp(Lambda(lambda x: (x * (x > 0)).sqrt()))}, "layer '1' (Lambda)"),
        ({"model": with_nan_weights}, "weights of layer '2' (Linear)"),
        ({"data": (rows()[0] * torch.nan, rows()[1])}, "batch itself"),
        ({"loss_func": lambda output, target: output.mean() + torch.nan}, "loss is not finite"),
    ],
)
def test_what_is_not_finite_in_fp32_is_named_and_never_called_safe(precision, arguments, words):
    report = toy(**arguments).check_numerics(precision)
    assert words in report.verdict and f"{precision} is safe" not in report.verdict and report.safe_scale is None


@pytest.mark.parametrize("factor", [1, 30, 1e3])
def test_the_first_line_gives_the_safe_scale(factor):
    report = toy(loss_func=lambda p, t: factor * nn.functional.mse_loss(p, t)).check_numerics()
    assert f"loss scale of {report.safe_scale:.0f} " in str(report).splitlines()[0]
