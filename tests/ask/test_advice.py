"What the analyses advise can be used as it stands"

import json
import re
import sys
from functools import partial

import pytest
import torch
from fastai.callback.core import Callback
from fastai.callback.data import PartialDL, WeightedDL
from fastai.learner import load_learner
from fastai.tabular import all as tabular
from fastai.vision import all as vision
from PIL import Image
from torch import nn

from fastai_mpt.ask import advice as verdict
from fastai_mpt.ask.batch_size import SizeTrial, _fastest
from support import fit_in_16_bits, mlp, overflowing, rows, silent, toy


def label(path):
    return int(path.stem) % 2


def photographs(folder):
    files = [folder / f"{index}.jpg" for index in range(30)]
    for file in files:
        Image.effect_noise((40, 30), 50).save(file)
    dls = vision.ImageDataLoaders.from_path_func(
        folder,
        files,
        label,
        item_tfms=vision.Resize(16),
        batch_tfms=vision.aug_transforms(),
        bs=4,
        num_workers=0,
        device="cpu",
    )
    return silent(vision.Learner(dls, vision.SimpleCNN((3, 8, 2)), opt_func=vision.RMSProp))


def table(folder):
    frame = tabular.pd.DataFrame({"x": rows(80)[0][:, 0], "y": rows(80)[1][:, 0]})
    dls = tabular.TabularDataLoaders.from_df(frame, cont_names=["x"], y_names="y", bs=8, device="cpu")
    return silent(tabular.tabular_learner(dls, [8]))


@pytest.mark.parametrize(
    "convert",
    [
        lambda learn: learn,
        lambda learn: learn.to_mpt(
            "bf16", loader=False, keep_fp32=nn.BatchNorm2d if hasattr(learn.dls, "vocab") else ()
        ),
    ],
)
@pytest.mark.parametrize("make, names", [(photographs, vision), (table, tabular)])
def test_every_change_that_could_be_offered_runs_as_pasted(tmp_path, monkeypatch, make, names, convert):
    monkeypatch.setattr(
        "fastai_mpt.ask.report.changes", lambda run: [*verdict._data_changes(run), *verdict._step_changes(run)]
    )
    monkeypatch.setattr("torch.compile", lambda function: function)
    learn = convert(make(tmp_path))
    learn.fit(1)
    codes = [change.code for change in learn.mpt_report().changes]
    for code in codes:
        exec(code, vars(names) | {"learn": (fresh := convert(make(tmp_path)))})
        fresh.fit(1)
        assert fresh.recorder.losses
        assert not (hasattr(learn, "mpt") and "compile" in code) or fresh.mpt.precision == "bf16"
    for word in ("num_workers", "AffineCoordTfm", "loader='auto'"):
        assert any(word in code for code in codes) == (make is photographs)


def test_memory_is_offered_where_it_is_the_limit_and_small_gains_are_not(monkeypatch):
    learn = toy().to_mpt()
    learn.fit(1)
    assert min(change.gain for change in learn.mpt_report().changes) >= 1.1
    monkeypatch.setattr("fastai_mpt.core.device.free_host_bytes", lambda: 1000)
    codes = [change.code for change in learn.mpt_report().changes]
    assert "learn.to_mpt(memory='least')" in codes and not any(".bs =" in code for code in codes)


def test_the_report_opens_with_its_gain_and_a_picture_beside_fp32_and_the_plan_is_a_table():
    learn = fit_in_16_bits(toy(model=lambda: mlp(nn.Linear(16, 16)), data=rows(512), bs=256).to_mpt("bf16"), 1)
    report = learn.mpt_report()
    opening = report._repr_html_().partition("<img")[0]
    assert "x as fast as in plain fp32" in opening and report.verdict in opening
    assert "do not shrink" in opening and "16-bit copies" in opening
    assert (
        report.memory["activations"] < report.fp32_memory["activations"] * 1.5 and report.fp32_seconds["backward"] > 0
    )
    assert "<table" in learn.mpt.plan._repr_html_() and json.dumps(learn.mpt.plan.to_dict())


def test_a_spike_is_not_the_fastest_batch():
    speeds = {8: 500, 16: 930, 32: 980, 64: 1600, 128: 1000}
    trials = [SizeTrial(size, True, 1, speed) for size, speed in speeds.items()]
    assert _fastest(trials, 0.1, lambda size: min(speeds[size], 1000)) == 16


@pytest.mark.parametrize("limit", [65536, 1000])
def test_max_bs_itself_can_be_the_answer(limit):
    found = toy().bs_find(max_bs=limit)
    assert (found.largest, found.limited_by) == (limit, "max_bs")


def test_check_numerics_does_not_advise_what_is_done():
    assert "keep_fp32=" in str(toy(model=overflowing).check_numerics())
    text = " ".join(str(toy(model=overflowing).to_mpt("fp16", keep_fp32=["1", "2"]).check_numerics()).split())
    assert "keep_fp32=" not in text and "No further layer" in text
    assert "e+" not in (text := str(toy().check_numerics("bf16"))) and "ample" in text


def test_check_shapes_tells_a_batch_from_its_tokens_and_knows_to_fp16():
    def found(bs):
        learn = toy(model=lambda: nn.Sequential(nn.Linear(8, 64), nn.Linear(64, 64)), data=rows(30, (6, 8)), bs=bs)
        learn.loss_func = lambda output, target: output.mean()
        return [(f.dimension, f.size, f.suggested) for f in learn.check_shapes("V100").findings]

    assert found(10) == [("batch × tokens", 60, 72)] and found(12) == []
    assert toy(model=mlp).to_fp16().check_shapes("A100").rules.startswith("Rules for fp16")


@pytest.mark.parametrize("as_loader", [False, True])
def test_an_exported_learner_takes_items_or_a_loader(tmp_path, as_loader):
    photographs(tmp_path).export("export.pkl")
    learn, data = load_learner(tmp_path / "export.pkl"), sorted(tmp_path.glob("*.jpg"))
    data = learn.dls.test_dl(data) if as_loader else data
    before = torch.nn.utils.parameters_to_vector(learn.model.parameters())
    assert learn.check_numerics(data=data).layers and learn.check_shapes(data=data).rules
    assert learn.mpt_compare(1, data=data).setups[0].speedup == 1 and learn.bs_find(max_bs=16, data=data).largest == 16
    assert "inference=True" in learn.mpt_compare(1, data=data).note
    assert learn.mpt_compare(1, data=data, inference=True).setups[0].differing == 0
    assert learn.mpt_report(data=data).limit and torch.equal(
        before, nn.utils.parameters_to_vector(learn.model.parameters())
    )
    with pytest.raises(ValueError, match="pass some items or a loader as `data`"):
        learn.check_shapes()


def test_no_bar_is_drawn_where_there_is_no_screen(capsys):
    toy(bars=True).mpt_compare(1)
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("kind", [partial(WeightedDL, wgts=[1] * 4 + [0] * 60), partial(PartialDL, partial_n=16)])
def test_advice_on_the_loader_keeps_what_it_samples(monkeypatch, kind):
    def sampled():
        return torch.cat([x for x, _ in learn.dls.train])

    monkeypatch.setattr("fastai_mpt.ask.report.changes", lambda run: list(verdict._data_changes(run)))
    monkeypatch.setattr("os.sched_getaffinity", lambda process: range(2), raising=False)
    learn = toy()
    learn.dls.loaders[0] = kind(list(zip(*rows(64), strict=True)), bs=4, shuffle=True, num_workers=0)
    learn.fit(1)
    before = sampled()
    for change in learn.mpt_report().changes:
        exec(change.code, {"learn": learn})
    assert learn.dls.train.bs == 16 and learn.dls.train.fake_l.num_workers == (2 if sys.platform == "linux" else 0)
    assert len(sampled()) == len(before) and len(sampled().unique(dim=0)) == len(before.unique(dim=0))


def test_one_open_picture_is_an_item(tmp_path):
    learn = photographs(tmp_path)
    assert learn.check_numerics("bf16", data=vision.PILImage.create(tmp_path / "0.jpg")).layers


@pytest.mark.parametrize(
    "about, opening",
    [
        ("Memory", r"After its forward pass, a step holds [\d.]+ kB, against"),
        ("weights", "No weight is half: all are stored in fp32"),
    ],
)
def test_the_report_answers_the_question_that_was_asked_first(about, opening):
    learn = fit_in_16_bits(toy().to_mpt("bf16"), 1)
    assert re.match(opening, str(learn.mpt_report(about=about)))


def test_a_gain_that_two_rounds_disagree_on_is_given_as_a_range():
    report = fit_in_16_bits(toy().to_mpt("bf16"), 1).mpt_report()
    for spread, words in [((1.0, 1.43), "runs 1.00x to 1.43x as fast"), ((1.2, 1.22), "runs 1.21x as fast")]:
        report.spread, report.speedup = spread, sum(spread) / 2
        assert words in " ".join(str(report).split())


def test_the_report_names_what_keeps_a_step_off_its_fastest_route(gpu):
    class LogsGradients(Callback):
        def before_step(self):
            pass

    learn = toy(gpu, cbs=LogsGradients()).to_mpt("fp16")
    learn.fit(1)
    assert "the callback LogsGradients (before_step)" in " ".join(str(learn.mpt_report()).split())
