import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from fastai.callback.tracker import SaveModelCallback
from fastai.data.block import DataBlock, RegressionBlock, TransformBlock
from fastai.learner import Learner
from fastai.optimizer import Adam
from fastai.text.learner import TextLearner
from fastcore.foundation import L
from torch import nn

from fastai_mpt.core.hardware import describe_cpu
from support import At, assert_same, convnet, fit_in_16_bits, flat_weights, images, mlp, on, overflowing, rows, toy

FIXTURE = Path(__file__).parent / "fixtures" / "checkpoint_v1.pth"


def test_save_and_load_resume_exactly(device, mode):
    mode |= {"growth_interval": 3} if mode["precision"] == "fp16" else {}
    first, second, unbroken = (toy(device).to_mpt(**mode) for _ in range(3))
    fit_in_16_bits(first, 2).save("half")
    assert_same(fit_in_16_bits(second.load("half"), 2), fit_in_16_bits(unbroken, 4))
    assert second.mpt.history == unbroken.mpt.history[8:]


def test_a_resumed_run_takes_over_the_plan():
    first, second = (toy("cpu", convnet, images()).to_mpt() for _ in "ab")
    first.fit(1)
    first.save("m")
    assert second.load("m").mpt.plan == first.mpt.plan
    second.fit(1)
    assert second.mpt.plan == first.mpt.plan
    assert toy("cpu", convnet, images()).to_mpt("bf16").load("m").mpt.plan is None


@pytest.mark.filterwarnings("ignore:Saved file doesn't contain")
@pytest.mark.parametrize("with_opt", [True, False])
def test_stock_fastai_and_we_load_each_others_checkpoints(device, mode, with_opt):
    ours, stock = fit_in_16_bits(toy(device).to_mpt(**mode), 1), toy(device)
    ours.save("ours", with_opt=with_opt)
    stock.load("ours", weights_only=True).save("stock", with_opt=with_opt)
    again = toy(device).to_mpt(**mode).load("stock")
    assert torch.equal(flat_weights(again), flat_weights(ours))
    if with_opt:
        assert_same(again, ours)


def test_files_saved_in_the_middle_of_an_epoch_hold_plain_fp32(device, mode):
    learn = toy(device, convnet, images()).to_mpt(**mode, channels_last=True)
    fit_in_16_bits(
        learn, 1, cbs=[At("after_loss", lambda learn: learn.save("middle", with_opt=False)), SaveModelCallback()]
    )
    for name in ("middle", "model"):
        weight = torch.load(f"models/{name}.pth")["0.weight"]
        assert weight.is_contiguous() and weight.dtype == torch.float32 and (weight != weight.half()).any()


@pytest.mark.parametrize(
    "spoil, words",
    [
        (lambda record: record | {"version": 2}, "newer"),
        (lambda record: record | {"scale": float("nan")}, "damaged"),
        (lambda record: record | {"scale": "large"}, "damaged"),
        (lambda record: record | {"plan": record["plan"] | {"precision": "fp8"}}, "damaged"),
        (lambda record: record | {"good_batches": float("inf")}, "damaged"),
        (lambda record: record | {"plan": record["plan"] | {"written": [1]}}, "damaged"),
        (lambda record: record | {"plan": record["plan"] | {"workload": {"trainable": "x"}}}, "damaged"),
        (lambda record: record | {"choices": {"precision": None}}, "damaged"),
        (lambda record: {"version": 1}, "damaged"),
        (lambda record: "text", "damaged"),
    ],
)
def test_a_bad_record_warns_and_the_weights_still_load(spoil, words):
    saved = fit_in_16_bits(toy().to_mpt("fp16", init_scale=64), 1)
    state = torch.load(path := saved.save("m"), weights_only=False)
    metadata = state["model"]._metadata[""]
    metadata["fastai_mpt"] = spoil(metadata["fastai_mpt"])
    torch.save(state, path)
    with pytest.warns(UserWarning, match=f"{words}.*weights were loaded"):
        learn = toy().to_mpt("fp16").load("m")
    assert_same(learn, saved)
    assert learn.mpt.loss_scale == 2**16 and learn.mpt.plan is None


@pytest.mark.filterwarnings("error:The checkpoint")
def test_a_plan_with_another_releases_kernel_is_made_again():
    saved = fit_in_16_bits(toy().to_mpt("fp16", init_scale=64), 1)
    state = torch.load(path := saved.save("m"), weights_only=False)
    state["model"]._metadata[""]["fastai_mpt"]["plan"]["kernels"] = ["another_kernel"]
    torch.save(state, path)
    learn = toy().to_mpt("fp16").load("m")
    assert_same(learn, saved)
    assert learn.mpt.loss_scale == 64 and learn.mpt.plan is None


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("kind", ["text", "scripted", "own state dict"])
def test_every_kind_of_learner_and_model_resumes(kind):
    class Own(nn.Sequential):
        def state_dict(self, *args, **kwargs):
            return dict(super().state_dict(*args, **kwargs))

    def make():
        learn = toy(
            model={"text": mlp, "scripted": lambda: torch.jit.script(mlp()), "own state dict": lambda: Own(*mlp())}[
                kind
            ]
        )
        learn.__class__ = TextLearner if kind == "text" else Learner
        return learn.to_mpt("fp16", init_scale=2.0**19)

    (learn := make()).fit(2)
    learn.save("m")
    # fastai 2.8.1's `TextLearner.load` refuses the `L` in its own optimizer's state.
    with torch.serialization.safe_globals([L] if kind == "text" else []):
        resumed = make().load("m")
    assert resumed.mpt.loss_scale == learn.mpt.loss_scale < 2**19 and resumed.mpt.plan == learn.mpt.plan


def test_the_version_1_checkpoint_opens():
    "Never write this file again: it stands for what users have stored"
    Path("models").mkdir()
    shutil.copy(FIXTURE, "models")
    learn = toy("cpu", overflowing).to_mpt("fp16")
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        learn.load(FIXTURE.stem)
    assert (learn.mpt.loss_scale, learn.loss_scaling.good_batches) == (512, 2)
    assert {state["step"] for state in learn.opt.state.values()} == {5}
    assert_same(dict(learn.model.state_dict()), dict(torch.load(FIXTURE, weights_only=False)["model"]))
    assert fit_in_16_bits(learn, 1).mpt.n_skipped == 0  # it knows which layer overflowed


@pytest.mark.parametrize("release", ["58e9b11", "2b118ea"])
def test_the_checkpoints_of_later_releases_open_with_their_plans(release):
    "Never write these files again either. They hold format 1, with its further keys"
    Path("models").mkdir()
    file = Path(shutil.copy(FIXTURE.with_stem(f"checkpoint_v1_{release}"), "models"))
    stored = torch.load(file, weights_only=False)["model"]
    record = stored._metadata[""]["fastai_mpt"]
    learn = on(describe_cpu(record["plan"]["workload"]["hardware"], ()), toy("cpu", overflowing), "fp16")
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        learn.load(file.stem)
        assert_same(dict(learn.model.state_dict()), dict(stored))
        assert (learn.mpt.loss_scale, learn.loss_scaling.good_batches) == (record["scale"], record["good_batches"])
        assert learn.mpt.plan.fp32_layers == record["plan"]["fp32_layers"] and "1" in learn.mpt.plan.keep_fp32
        assert fit_in_16_bits(learn, 1).mpt.n_skipped == 0


def test_exports_predict_where_this_package_is_absent():
    x, y = rows()
    block = DataBlock((TransformBlock, RegressionBlock), get_x=lambda index: x[index], get_y=lambda index: y[index])
    dls = block.dataloaders(list(range(32)), bs=8, num_workers=0, device="cpu")
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
    learn = Learner(dls, model, opt_func=Adam).to_mpt("fp16", master_weights=True, init_scale=64)
    exporter = At("after_loss", lambda learn: learn.remove_cb(exporter).export("middle.pkl"))
    fit_in_16_bits(learn.add_cb(exporter), 2)
    callbacks = list(learn.cbs)
    learn.export()
    assert list(learn.cbs) == callbacks and learn.mpt.history
    torch.save(model(x[:1]).detach()[0], "expected.pt")
    script = (
        "import sys, torch; sys.modules['fastai_mpt'] = None; from fastai.learner import load_learner;"
        "load_learner('middle.pkl').predict(0);"
        "torch.testing.assert_close(load_learner('export.pkl').predict(0)[2], torch.load('expected.pt'))"
    )
    child = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert child.returncode == 0, child.stderr


def test_a_failed_export_loses_nothing():
    learn = fit_in_16_bits(toy().to_mpt("bf16"), 1)
    learn.dls.new_empty = lambda: None
    before = learn.dls, learn.opt, learn.mpt
    with pytest.raises((RuntimeError, OSError)):
        learn.export("no/such/folder.pkl")
    assert (learn.dls, learn.opt, learn.mpt) == before
