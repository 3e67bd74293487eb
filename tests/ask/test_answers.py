"What an analysis says is what a fit then does"

import random
import re
import time

import pytest
import torch
from fastai.callback.core import Callback
from fastai.layers import ConvLayer
from fastai.losses import CrossEntropyLossFlat
from fastai.metrics import mae
from fastai.vision.models.unet import DynamicUnet
from torch import nn

from fastai_mpt.ask.advice import Measured, changes
from fastai_mpt.ask.compare import OTHER_SEED
from fastai_mpt.ask.measure import NewTensors
from fastai_mpt.core.hardware import gpu_named
from fastai_mpt.core.tensors import storage_bytes
from fastai_mpt.plan import Plan
from support import assert_same, convnet, fit_in_16_bits, images, mlp, rows, snapshot, toy


def random_model(seed):
    pick = random.Random(seed)
    width, layers = pick.choice([8, 16]), []
    for _ in range(pick.randint(1, 3)):
        layers += [nn.Conv2d(width, width, 3, padding=1), pick.choice([nn.ReLU(), nn.GELU(), nn.BatchNorm2d(width)])]
    return nn.Sequential(nn.Conv2d(3, width, 1), *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1))


@pytest.mark.parametrize("seed", range(6))
def test_the_advised_scale_does_not_overflow_and_one_far_above_it_does(seed):
    def make():
        x, y = images(8)
        return toy("cpu", lambda: random_model(seed), (x * (1 + seed), y * 10 ** (seed % 3)), (x, y))

    safe = make().check_numerics("fp16").safe_scale
    assert "overflow" in make().check_numerics("fp16", loss_scale=64 * safe).notes[0]
    # A batch that overflows runs again at a lower scale.
    at_safe, above = (fit_in_16_bits(make().to_mpt("fp16", loss_scale=scale), 1).mpt for scale in (safe, 64 * safe))
    assert at_safe.history[0].scale == safe and above.history[0].scale < 64 * safe


class OwnLoss(Callback):
    def after_loss(self):
        self.learn.loss_grad = nn.functional.mse_loss(self.pred, self.y)
        self.learn.loss = self.loss_grad.clone()


@pytest.mark.parametrize("seed", range(6))
def test_a_real_fits_peak_is_within_a_tenth_of_bs_finds(seed):
    def make(bs):
        own = {"loss_func": lambda *_: torch.zeros(()), "cbs": OwnLoss()} if seed % 2 else {}
        return toy("cpu", lambda: random_model(seed), images(256), bs=bs, **own).to_mpt(["fp32", "bf16"][seed // 2 % 2])

    found = make(8).bs_find(max_bs=64)
    learn = make(found.largest)
    with NewTensors() as counter:
        learn.fit(1)
    assert counter.peak + storage_bytes(list(learn.model.parameters())) == pytest.approx(
        found.trials[-1].peak_bytes, rel=0.1
    )


def test_bs_find_gives_a_larger_batch_in_16_bits_and_for_inference():
    def deep():
        return nn.Sequential(nn.Conv2d(3, 3, 1), *(ConvLayer(3, 3) for _ in range(8)), random_model(0))

    learn = toy("cpu", deep, images()).to_mpt("bf16")
    training, inference = (learn.bs_find("400kB", max_bs=9999, inference=flag) for flag in (False, True))
    assert 0 < learn.to_fp32().bs_find("400kB", max_bs=9999).largest < training.largest < inference.largest


@pytest.mark.parametrize(
    "gpu, precision, opening",
    [
        ("V100", "fp16", "Yes, by rule: the tensor cores of V100 would run 100% of the arithmetic in 16 bits"),
        ("V100", "bf16", "No, by rule: the tensor cores of V100 serve fp16 alone"),
        ("V100", "auto", "No, by rule"),  # too little arithmetic to leave fp32
        ("RTX Titan", "fp32", "No, by rule: the tensor cores of RTX Titan serve fp16 alone"),
        ("GTX 1080", "fp16", "No, by rule: GTX 1080 has no tensor cores"),
        (
            "A100",
            "fp32",
            "Partly, by rule: the tensor cores of A100 would run 0% of the arithmetic in 16 bits, and 100%",
        ),
    ],
)
def test_the_shape_check_opens_with_yes_or_no(gpu, precision, opening):
    text = str(toy("cpu", convnet, images()).to_mpt(precision).check_shapes(gpu)).replace("\n", " ")
    assert text.startswith(opening) and "by rule" in text


def test_a_unet_is_not_told_to_change_sizes_that_it_has_no_argument_for():
    def model():
        return DynamicUnet(nn.Sequential(*(nn.Sequential(nn.Conv2d(n, 64, 3, 2, 1)) for n in (3, 64))), 3, (8, 8))

    x = rows(8, (3, 8, 8))[0]
    assert toy("cpu", model, (x, x), (x, x)).check_shapes("V100").findings == []


def slow(value):
    time.sleep(0.01)
    return value


def promised(comparison):
    return float(re.search(r"([\d.]+)x as fast as in stock fp32", comparison.verdict)[1])


def test_the_comparison_opens_with_the_fits_gain_and_names_loading_only_if_it_is_the_limit(monkeypatch):
    seconds = {"fp32": 0.02, "bf16": 0.01, "fp16": 0.1}
    monkeypatch.setattr(
        "fastai_mpt.ask.compare.step_seconds", lambda sandbox, setup, *_: [seconds[setup.get("precision", "fp32")]]
    )
    starved, fed = toy(), toy()
    starved.dls.train.after_item = slow
    starved, fed = starved.mpt_compare(1, emulated=True), fed.mpt_compare(1, emulated=True)
    assert promised(starved) < 1.15 and "The limit is loading" in starved.verdict
    assert promised(fed) > 1.5 and "load" not in fed.verdict


def test_steps_train_each_type_on_the_same_batches_and_leave_no_trace():
    learn = toy(model=lambda: mlp(nn.Dropout(0.1)), data=rows(128), shuffle=True, metrics=mae)
    before, comparison = snapshot(learn), learn.mpt_compare(1, emulated=True, steps=60)
    assert_same(snapshot(learn), before)
    curves = {name: torch.tensor(curve) for name, curve in comparison.losses.items()}
    assert (
        list(curves) == ["fp32", "fp16", "bf16", OTHER_SEED]
        and curves["fp32"][-10:].mean() < curves["fp32"][:10].mean()
    )
    assert 0 < (curves["bf16"] - curves["fp32"]).norm() < 0.1 * (curves[OTHER_SEED] - curves["fp32"]).norm()
    assert str(comparison).startswith("16 bits learn as well") and len(comparison.plot_losses().lines) == 4
    assert f"mae {comparison.scores['fp16']['mae']:.4g} in fp16" in comparison.learning


def test_a_type_that_learns_less_is_named():
    class Saboteur(Callback):
        def before_step(self):
            if hasattr(self.learn, "mpt") and self.learn.mpt.precision == "bf16":
                self.opt.set_hyper("lr", 0)

    learning = toy(data=rows(128), cbs=Saboteur()).mpt_compare(1, emulated=True, steps=40).learning
    assert learning.startswith("bf16 did not learn as fp32 does: validation loss")


@pytest.mark.parametrize("lr", [30.0, 1e30])
def test_there_is_no_verdict_on_learning_where_fp32_diverges(lr):
    learning = toy().mpt_compare(1, emulated=True, steps=12, lr=lr).learning
    assert learning.startswith(f"No verdict: fp32 itself did not learn in 12 steps at lr={lr}")


def test_inference_counts_the_predictions_that_differ():
    x = rows(512)[0]
    learn = toy("cpu", lambda: nn.Sequential(nn.Linear(8, 64), nn.Linear(64, 500)), *[(x, torch.arange(512) % 500)] * 2)
    learn.loss_func = CrossEntropyLossFlat()
    fp32, fp16, bf16 = learn.mpt_compare(1, emulated=True, inference=True).setups
    with torch.autocast("cpu", torch.bfloat16):
        rounded = learn.model(x).argmax(1)
    assert (
        fp32.differing
        == 0
        < bf16.differing
        == pytest.approx(float((rounded != learn.model(x).argmax(1)).float().mean()), abs=0.01)
    )
    assert fp16.latency > 0 and bf16.peak_bytes < learn.mpt_compare(1, emulated=True).setups[2].peak_bytes
    with pytest.raises(ValueError, match="steps=5 trains, and inference=True does not"):
        learn.mpt_compare(steps=5, inference=True)
    with pytest.raises(ValueError, match="lr=0.1 is the rate at which steps= trains"):
        learn.mpt_compare(lr=0.1)


@pytest.mark.parametrize(
    "fixed, deterministic, advised", [(True, False, True), (False, False, False), (True, True, False)]
)
def test_cudnns_search_is_advised_for_fixed_shapes_unless_determinism_was_asked_for(
    monkeypatch, fixed, deterministic, advised
):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", deterministic)
    seconds = dict.fromkeys(["loader", "batch transforms", "forward", "backward", "optimizer", "other"], 0.01)
    run = Measured(Plan(precision="fp16"), gpu_named("V100"), seconds, 0.02, 0, 1, 64, could_search=fixed)
    assert any("cudnn.benchmark" in change.code for change in changes(run)) == advised
