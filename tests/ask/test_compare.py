import time

import pytest
import torch
from fastai.vision import all as fv
from torch import nn

from fastai_mpt.ask.compare import Setup, _speed_verdict
from fastai_mpt.ask.measure import Loading, time_loading
from fastai_mpt.ask.sandbox import Sandbox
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
        "Expect a fit with to_mpt to run 2.00x as fast as in stock fp32 (2.00x from bf16, times 1.00x"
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


def made_up(**rows):
    "Set-ups from their seconds and their output errors, beside stock fp32 at 4 seconds"
    setups = [Setup("fp32", samples_per_second=1 / 4, speedup=1, peak_bytes=8, call="to_fp32()")]
    for name, (seconds, error) in rows.items():
        setups.append(Setup(name, name, None, 1 / seconds, 4 / seconds, None, 8, error, call=f"to_mpt({name!r})"))
    return setups


@pytest.mark.parametrize(
    "errors, advised, is_told",
    [((0.01, 0.08), "bf16", False), ((0.03, 0.3), "fp16", False), ((0.2, 0.3), "bf16", True)],
)
def test_a_set_up_that_is_far_from_fp32_loses_or_is_told_of(errors, advised, is_told):
    setups = made_up(fp16=(2, errors[0]), bf16=(1, errors[1]))
    verdict, call = _speed_verdict(setups, 1, Loading(0, 0, 0, True), inference=False)
    assert call == f"to_mpt({advised!r})" and ("30% off fp32's" in verdict) == is_told


@pytest.mark.parametrize("decoding, gain, advised", [(10, "2.00x", "to_mpt('fp32')"), (0, "1.00x", "to_fp32()")])
def test_the_gain_of_a_fit_counts_the_cache(decoding, gain, advised):
    verdict, call = _speed_verdict(made_up(fp32=(4, 0)), 1, Loading(16, 0, 0, True, decoding), inference=False)
    assert f"{gain} as fast as in stock fp32" in verdict and call == advised
    assert ("from the second epoch on" in verdict) == bool(decoding)


@pytest.mark.parametrize("limit, least, most", [("auto", 0.8, 1), (8 * 3 * 32**2, 0.15, 0.25)])
def test_decoding_is_timed_for_as_many_files_as_the_cache_holds(tmp_path, monkeypatch, limit, least, most):
    files = [tmp_path / f"{index}.png" for index in range(40)]
    for file in files:
        fv.Image.new("RGB", (32, 32)).save(file)
    dls = fv.ImageDataLoaders.from_lists(tmp_path, files, [0, 1] * 20, bs=4, num_workers=0, device="cpu")
    clock, stock = [0.0], fv.Image.open  # only opening a file takes time
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(fv.Image, "open", lambda file: clock.__setitem__(0, clock[0] + 1) or stock(file))
    with Sandbox(fv.Learner(dls, fv.SimpleCNN((3, 2))).to_mpt(loader=limit)) as sandbox:
        loading = time_loading(sandbox)
    assert loading.items == 4 and least <= loading.decoding / loading.items <= most
