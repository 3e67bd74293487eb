"How often a fit syncs, counted on the virtual GPU"

import itertools
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from fastai.vision import all as fv
from torch import nn

from fastai_mpt import seam
from fastai_mpt.core.device import upload
from fastai_mpt.shadow.schedule import InputRanges
from support import PATCHES, At, SyncLog, assert_same, mlp, only, rows, toy

SETUPS = {"fp32": {}, "bf16": {}, "fp16": {"init_scale": 256}}
BATCHES = 12


def converted(precision, **more):
    return lambda learn: learn.to_mpt(precision, verbose=False, **SETUPS[precision] | more)


def pictures(batches=BATCHES):
    x = torch.rand(8 * batches, 3, 6, 6, generator=torch.Generator().manual_seed(0))
    return x, (x[:, 0].mean((1, 2)) > 0.5).long()


@pytest.fixture
def fitted(counts):
    "Fits a small CNN, and gives what happened from each call of the model to the next"

    def fit(convert, data=None, valid=None, depth=2, first=nn.Identity, **arguments):
        fv.set_seed(0)
        train, valid = (
            [*zip(map(fv.TensorImage, x), y, strict=True)] for x, y in (data or pictures(), valid or pictures(4))
        )
        note = fv.Lambda(lambda x: log.note("forward", x))
        body = [fv.ConvLayer(8, 8) for _ in range(depth)]
        model = nn.Sequential(note, first(), fv.ConvLayer(3, 8), *body, fv.PoolFlatten(), nn.Linear(8, 2)).cuda()
        dls = fv.DataLoaders(*(fv.TfmdDL(part, bs=8, num_workers=0) for part in (train, valid)), device="cuda")
        learn = fv.Learner(dls, model, fv.CrossEntropyLossFlat(), **{"metrics": fv.accuracy} | arguments)
        log = SyncLog(counts)
        PATCHES.setattr(seam, "upload", lambda *args: log.note("upload", upload(*args)))
        convert(learn).fit_one_cycle(1, 1e-2)
        state = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
        return SimpleNamespace(learn=learn, state=state, steps=log.between("forward"), syncs=log.entries.count("sync"))

    return fit


@pytest.mark.parametrize("precision", SETUPS)
@pytest.mark.parametrize("arguments", [{}, {"cbs": fv.GradientClip, "opt_func": partial(fv.SGD, mom=0.9)}])
def test_a_steady_step_syncs_once_after_the_next_batch_is_ready(fitted, precision, arguments):
    steps = fitted(converted(precision), **arguments).steps
    assert steps[2 : BATCHES - 1] == [["upload", "upload", "sync"]] * (BATCHES - 3)


@pytest.mark.parametrize("precision", SETUPS)
@pytest.mark.parametrize("arguments", [{"cbs": partial(fv.GradientAccumulation, 16)}, {"opt_func": fv.RMSProp}])
def test_with_accumulation_or_another_optimizer_it_still_syncs_once(fitted, precision, arguments):
    arguments = {name: value() if name == "cbs" else value for name, value in arguments.items()}
    steps = fitted(converted(precision), **arguments).steps
    assert [step.count("sync") for step in steps[2 : BATCHES - 1]] == [1] * (BATCHES - 3)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("event", ["before_batch", "after_pred", "before_step", "after_batch"])
def test_a_listener_gets_the_recorders_sync_too_and_one_more_for_the_predictions(fitted, precision, event):
    steps = fitted(converted(precision), cbs=fv.Callback(**{event: lambda callback: None})).steps
    assert {step.count("sync") for step in steps[3 : BATCHES - 1]} == {3 if event == "after_pred" else 2}


@pytest.mark.parametrize("constant", [torch.tensor(0.0), 0.0])
@pytest.mark.parametrize("batch", [0, 2])
def test_a_metric_may_give_a_constant_for_some_batches(fitted, constant, batch):
    def metric(calls, pred, y):
        return constant if next(calls) == batch else fv.accuracy(pred, y)

    stock, ours = (fitted(way, metrics=partial(metric, itertools.count())) for way in (fv.noop, converted("fp32")))
    assert float(ours.learn.final_record[-1]) == pytest.approx(float(stock.learn.final_record[-1]))


def test_what_the_recorder_holds_is_stock_fastais_and_on_the_host(fitted):
    stock, ours = fitted(fv.noop), fitted(converted("fp32"))
    assert_same(ours.state, stock.state, 1e-4)
    for name in ("losses", "values", "lrs"):
        assert_same(*(torch.tensor(getattr(run.learn.recorder, name)) for run in (ours, stock)), 1e-5)
    assert all(loss.is_cpu for loss in ours.learn.recorder.losses) and ours.learn.metrics[0].total.is_cpu


def test_the_checks_sync_as_often_at_any_depth(fitted):
    shallow, deep = (fitted(converted("bf16", channels_last=False), pictures(4), depth=depth) for depth in (2, 12))
    assert deep.syncs <= shallow.syncs + 2 <= 30


@pytest.mark.filterwarnings("ignore:to_mpt")
@pytest.mark.parametrize("arguments", [{}, {"cbs": fv.GradientAccumulation}])
def test_a_batch_that_overflows_behind_the_hosts_back_is_trained_on(fitted, arguments):
    x, y = pictures()
    x[40:48] *= 1e6
    stock, ours = (fitted(c, (x, y), opt_func=fv.SGD, **arguments) for c in (fv.noop, converted("fp16")))
    assert ours.learn.mpt.n_skipped == 0
    assert_same(ours.state, stock.state, 0.01)


def test_a_validation_whose_range_came_late_is_repeated_if_the_shadow_disagrees(fitted):
    def waves():
        return fv.Lambda(lambda x: (x @ torch.eye(6).to(x.device)).sin())

    x, y = pictures(4)
    x[16:] *= 5000
    stock, ours = (fitted(c, pictures(2), (x, y), first=waves, opt_func=fv.SGD) for c in (fv.noop, converted("bf16")))
    assert "1" in ours.learn.mpt.prediction_plan.fp32_layers
    assert ours.learn.recorder.values[0][1] == pytest.approx(stock.learn.recorder.values[0][1], rel=2e-3)


@pytest.mark.parametrize("call", ["mpt_report", "mpt_compare", "check_shapes", "check_numerics", "bs_find"])
def test_the_analyses_run_on_a_gpu_that_is_nearly_full(fitted, call):
    learn = fitted(converted("bf16"), pictures(2)).learn
    with only(30e6):
        assert len(str(getattr(learn, call)())) > 40


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("event", ["before_fit", "after_pred", "after_loss"])
def test_a_large_batch_is_compared_although_its_range_comes_late(gpu, monkeypatch, precision, event):
    "A GPU only looks at the range along with the step's sync"
    stock_begin = InputRanges.begin_batch

    def run(can_wait):
        def begin_batch(self, plan, xb, may_wait):
            return stock_begin(self, plan, xb, may_wait and can_wait)

        monkeypatch.setattr(InputRanges, "begin_batch", begin_batch)
        x, y = rows(48)
        x[24:32] *= 4096
        seen = []
        learn = toy(gpu, lambda: mlp(fv.Lambda(torch.sin)), (x, y)).to_mpt(precision)
        learn.fit(1, cbs=At(event, lambda learn: seen.append(learn.iter), None))
        assert seen in ([], list(range(6))) and len(learn.mpt.history) == 6
        return learn

    with pytest.warns(UserWarning, match="plan has changed|whole model"):
        assert_same(run(can_wait=True), run(can_wait=False))


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("has_own_batch", [False, True])
def test_a_large_batch_is_compared_at_once_if_it_cannot_run_again_unseen(gpu, precision, has_own_batch):
    x, y = rows(48)
    x[24:32] *= 10
    learn, calls = toy(gpu, data=(x, y)).to_mpt(precision), []
    if has_own_batch:
        learn._do_one_batch = lambda: fv.Learner._do_one_batch(learn)
    else:
        learn.model[0].register_forward_hook(lambda layer, *_: calls.append(learn.iter) if layer.training else None)
    learn.fit(1)
    largest = max(figures[1] for (training, _), figures in learn.mpt.plans.schedule.seen.items() if training)
    assert largest == pytest.approx(float(x.abs().max())) and calls in ([], list(range(6)))
