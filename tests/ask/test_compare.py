import pytest
import torch
from torch import nn

from fastai_mpt.ask.compare import Setup, _speed_verdict
from fastai_mpt.ask.measure import Loading
from fastai_mpt.core.hardware import gpu_named
from support import convnet, described_as, images, mlp, overflowing, rows, toy


def test_every_setup_really_runs(device):
    def deep():
        return mlp(
            *(layer for _ in range(8) for layer in (nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.GELU()))
        )

    comparison = toy(device, deep, rows(512), bs=512).to_mpt(master_weights=True).mpt_compare(1, emulated=True)
    setups = {setup.name: setup for setup in comparison.setups}
    stock = ["to_fp16()"] if device == "cuda" else []
    assert list(setups) == ["fp32", "fp16", "bf16", "fp32 + to_mpt", "fp16 + masters", "bf16 + masters", *stock]
    assert all(setups[name].output_error == pytest.approx(setups["fp16"].output_error, rel=0.5) for name in stock)
    for suffix in ("", " + masters"):
        fp16, bf16 = setups["fp16" + suffix], setups["bf16" + suffix]
        assert setups["fp32"].output_error == 0 < fp16.output_error < bf16.output_error < 0.1
        assert 0 < fp16.gradient_error < bf16.gradient_error < 0.1
        if device == "cpu":  # a GPU's count is the whole process's, and varies by a tenth at so small a size
            assert bf16.peak_bytes < min(1.02 * fp16.peak_bytes, 0.95 * setups["fp32"].peak_bytes)
    assert len(comparison.plot()[0].patches) == len(setups)


def test_speeds_are_medians_of_the_rounds_and_the_verdict_names_the_fastest(monkeypatch):
    seconds = {"fp32": [4.0] * 3, "fp16": [8.0] * 3, "bf16": [1.0, 4.0, 2.0]}
    monkeypatch.setattr(
        "fastai_mpt.ask.compare.step_seconds", lambda sandbox, setup, *_: seconds[setup.get("precision", "fp32")]
    )
    comparison = toy().mpt_compare(3, emulated=True)
    bf16 = comparison.setups[2]
    assert (bf16.speedup, bf16.spread, bf16.samples_per_second) == (2, (1, 4), 4)
    assert comparison.verdict.startswith(
        "Expect a fit to run 2.00x as fast as in stock fp32 (2.00x from bf16, times 1.00x"
    )
    assert comparison.call.startswith("to_mpt('bf16'")


def test_before_a_fit_it_shows_what_to_mpt_would_run():
    class Waves(nn.Module):
        def forward(self, x):
            return ((x + 3000) @ torch.eye(8)).sin()

    bf16 = toy(model=lambda: nn.Sequential(Waves(), *mlp())).mpt_compare(1, emulated=True).setups[2]
    assert bf16.output_error < 0.02 and "'0'" in bf16.call


def test_emulated_types_are_skipped_with_the_reason():
    described_as(gpu_named("V100"))
    comparison = toy().mpt_compare(rounds=1)
    assert [setup.speedup is not None for setup in comparison.setups] == [True, True, False, True, True]
    assert "bf16 is emulated on V100" in str(comparison)


def test_a_layer_that_overflows_is_kept_in_fp32_as_in_a_fit(device):
    comparison = toy(device, overflowing).mpt_compare(1, emulated=True)
    setups = [setup for setup in comparison.setups if setup.name != "to_fp16()"]
    assert [setup.output_error < 0.1 for setup in setups] == [True] * 4
    assert ["'1'" in setup.call for setup in setups] == [False, True, False, False]


def test_a_loss_that_fails_is_not_replaced_by_another():
    with pytest.raises(AttributeError, match="missing"):
        toy(loss_func=lambda output, target: output.missing).mpt_compare(1)


@pytest.mark.parametrize("faster", [True, False])
def test_both_layouts_are_timed_and_the_call_gives_the_faster(monkeypatch, faster):
    def seconds(sandbox, setup, batch, steps):
        plan = sandbox.run(setup, sandbox.ready(batch, 1)).plan
        return [1.0 if plan.precision == "bf16" and plan.channels_last == faster else 2.0]

    monkeypatch.setattr("fastai_mpt.ask.compare.step_seconds", seconds)
    learn = toy("cpu", convnet, images())
    eval("learn." + learn.mpt_compare(1, emulated=True).call).fit(1)
    assert (learn.mpt.precision, learn.mpt.plan.channels_last) == ("bf16", faster)


@pytest.mark.parametrize("inference", [False, True])
def test_the_output_error_is_not_that_of_a_batch_that_was_checked_and_mended(inference):
    def offset():
        model = mlp()
        model[0].bias.data += 8  # it dwarfs what tells the samples apart
        return nn.Sequential(model[0], nn.Linear(16, 16), nn.Linear(16, 1))

    learn = toy(model=offset, valid=rows(8))
    assert learn.mpt_compare(1, emulated=True, inference=inference).setups[2].output_error > 0.002


def test_learning_needs_a_validation_set_of_any_kind():
    learn = toy()
    learn.dls.loaders[1] = torch.utils.data.DataLoader([])
    with pytest.raises(ValueError, match="needs targets to train on and a validation set"):
        learn.mpt_compare(1, steps=4)


@pytest.mark.parametrize("stock_seconds, gain, call", [(3.0, "1.50x", "to_mpt('fp16'"), (1.0, "0.50x", "to_fp16()")])
def test_the_gain_of_to_fp16_is_never_counted_as_ours(stock_seconds, gain, call):
    def row(name, precision, seconds, call):
        return Setup(name, precision, samples_per_second=1 / seconds, speedup=4 / seconds, peak_bytes=8, call=call)

    setups = [row("fp32", "fp32", 4, "to_fp32()"), row("fp16", "fp16", 2, "to_mpt('fp16')")]
    setups.append(row("to_fp16()", "fp16", stock_seconds, "to_fp16()"))
    verdict, advised = _speed_verdict(setups, 1, Loading(0, 0, 0, True), inference=False)
    assert f"{gain} as fast as with to_fp16(), and 2.00x as fast as in stock fp32 (2.00x from fp16" in verdict
    assert advised.startswith(call)
