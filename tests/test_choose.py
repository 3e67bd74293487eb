"The decisions of 'auto', with described hardware and scripted clocks"

import itertools
import time
from functools import partial

import pytest
import torch
from fastai.torch_core import params, set_seed
from fastcore.basics import defaults
from torch import nn

from fastai_mpt.core.hardware import describe_cpu, gpu_named
from fastai_mpt.levers.lever import Trial
from fastai_mpt.plan import Plan
from fastai_mpt.planner.race import Duel
from fastai_mpt.speed.depthwise import DepthwiseBackward
from support import (
    NATIVE,
    At,
    Spy,
    assert_same,
    convnet,
    fit_in_16_bits,
    images,
    mlp,
    on,
    pinned,
    raising,
    rows,
    toy,
    watch_dtypes,
)

OLD = describe_cpu("an old CPU", {"avx2"})
LONG = rows(800)  # a hundred steps


def depthwise():
    return convnet().insert(4, nn.Conv2d(8, 8, 5, padding=2, groups=8))


@pytest.mark.parametrize(
    "hardware, first, last",
    [(NATIVE, "bf16", "bf16"), (OLD, "fp32", "fp32"), (gpu_named("V100"), "fp16", "fp16")]
    + [
        (gpu_named("GTX 1080 Ti"), "fp32", "fp16"),
        (gpu_named("GTX 1660"), "fp32", "fp32"),
        (gpu_named("A100"), "bf16", "bf16"),
    ],
)
def test_a_short_fit_keeps_the_hardwares_guess_and_a_long_one_tries_the_other_type(clock, hardware, first, last):
    learn = on(hardware, toy(), init_scale=64)
    seen = watch_dtypes(learn.model[0])
    assert learn.mpt.precision is None
    learn.fit(1)
    assert learn.mpt.precision == first and seen == {learn.mpt.plan.dtype}
    assert learn.mpt.plan.speedup is None and learn.mpt.plan.source("precision") == "hardware"
    learn.fit(100)
    assert learn.mpt.precision == last and {plan.precision for plan in clock.plans} == {last, "fp32"}
    assert learn.mpt.plan.speedup == (None if last == "fp32" else 2)


@pytest.mark.parametrize("cost, precision", [(0.5, "bf16"), (1.02, "bf16"), (1.1, "fp32"), (1.6, "fp32")])
def test_fp32_takes_over_where_16_bits_lose(clock, cost, precision):
    clock.cost = lambda plan: 1.0 if plan.precision == "fp32" else cost
    learn = on(NATIVE, toy(data=LONG))
    learn.fit(1)
    assert learn.mpt.precision == precision and learn.mpt.plan.source("precision") == "measured"
    assert f"bf16 ran at {1 / cost:.2f}x" in learn.mpt.plan.reasons["precision"]
    assert bool(learn.mpt.plan.keep_fp32) == (precision == "bf16")


class SlowIn16Bits(nn.Module):
    def forward(self, x):
        time.sleep(0.03 * (x.dtype != torch.float32))
        return x


def test_the_real_clock_reaches_the_race():
    learn = on(NATIVE, toy(model=lambda: mlp(SlowIn16Bits()), data=LONG))
    learn.fit(1)
    assert learn.mpt.precision == "fp32"


@pytest.mark.parametrize("steps", [20, 60, 100, 400])
def test_trials_lose_at_most_a_twentieth_of_the_fit(clock, steps):
    clock.cost = lambda plan: (
        (1 + (plan.precision == "fp32")) * (1.4 - 0.4 * plan.channels_last) * (1.5 - 0.5 * len(plan.kernels))
    )
    learn = on(NATIVE, toy("cpu", depthwise, images(160)))
    learn.fit(steps // 20)
    assert sum(clock.cost(plan) - 1 for plan in clock.plans) <= 0.05 * steps
    assert len(learn.mpt.plan.tried) == {20: 0, 60: 1}.get(steps, len(learn.mpt.plan.tried)) <= 3
    assert (learn.mpt.precision, learn.mpt.plan.channels_last, learn.mpt.plan.kernels) == (
        "bf16",
        True,
        ("depthwise_backward",),
    )


@pytest.mark.parametrize("start", range(1, 12))
def test_three_disturbed_steps_in_a_row_do_not_give_fp32_the_race(clock, start):
    steps = itertools.count()
    clock.cost = lambda plan: (1.0 if plan.precision == "fp32" else 0.8) * (3 if 0 <= next(steps) - start < 3 else 1)
    learn = on(NATIVE, toy(data=LONG))
    learn.fit(1)
    assert learn.mpt.precision == "bf16"


class FitsIn16Bits(nn.Module):
    def forward(self, x):
        if x.nbytes > 8 * 16 * 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return x


def test_where_only_16_bits_fit_they_are_still_checked_and_the_trial_of_fp32_costs_no_batch(clock):
    learn, named = (on(NATIVE, toy(model=lambda: mlp(FitsIn16Bits()), data=LONG), p) for p in ("auto", "bf16"))
    learn.fit(1)
    assert_same(learn, fit_in_16_bits(named, 1))
    assert (
        learn.mpt.plan.error > 0 and "not fp32, since it fails (OutOfMemoryError" in learn.mpt.plan.reasons["precision"]
    )
    assert learn.check_shapes().rules and learn.check_numerics().layers


@pytest.mark.parametrize("last_is_faster", [True, False])
def test_the_printed_call_pins_the_final_plan(clock, capsys, last_is_faster):
    clock.cost = lambda plan: (
        (1 if plan.precision == "fp32" else 0.5) * (0.8 if plan.channels_last == last_is_faster else 1)
    )
    raced = on(NATIVE, toy("cpu", convnet, images(800)), master_weights=True, growth_interval=7)
    raced.fit(2)
    text = capsys.readouterr().out
    assert text.count("x the speed") == text.count("To pin") == 1 and max(map(len, text.splitlines())) <= 100
    assert raced.mpt.plan.channels_last == last_is_faster
    again = fit_in_16_bits(pinned(text, toy("cpu", convnet, images())), 1)
    assert again.mpt.plan.key == raced.mpt.plan.key


def test_a_named_precision_and_determinism_ignore_the_clock(clock, monkeypatch):
    named = fit_in_16_bits(on(NATIVE, toy("cpu", convnet, images(800)), "bf16"), 1)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)  # so that it is put back
    deterministic = on(NATIVE, toy("cpu", convnet, images(800)))
    set_seed(0, reproducible=True)
    watch_dtypes(deterministic.model[0])  # a hooked layer's output is contiguous, so the next one rounds differently
    deterministic.fit(1)
    assert_same(named, deterministic)
    assert named.mpt.plan.channels_last and named.mpt.plan.speedup is None and not clock.plans


def spied(data=LONG, **kwargs):
    return toy(
        model=lambda: mlp(Spy()), data=data, splitter=lambda model: [params(model[0]), params(model[3])], **kwargs
    )


def test_what_was_learnt_lasts_until_the_batch_changes_much(clock):
    learn = on(NATIVE, spied())
    learn.fit(1, 1e-4)

    def extra_work(change):
        "The steps of fp32, and the samples beyond its own, in the fit after `change`"
        change()
        clock.plans.clear(), Spy.samples()
        learn.fit(1, 1e-4)
        return sum(plan.precision == "fp32" for plan in clock.plans), Spy.samples() - 816

    learn.save("m")
    assert extra_work(lambda: learn.lr_find(num_it=6, end_lr=1e-4, show_plot=False, suggest_funcs=None)) == (0, 0)
    assert extra_work(learn.freeze) == (0, 0)
    assert extra_work(learn.unfreeze) == (0, 0)
    learn = on(NATIVE, spied()).load("m")
    assert extra_work(learn.get_preds) == (0, 0)
    assert extra_work(lambda: setattr(learn.dls.train, "bs", 2))[0] == 2


@pytest.mark.parametrize("bs", [4, 8, 32, 128])
@pytest.mark.parametrize("precision", ["auto", "bf16"])
def test_a_healthy_model_runs_once_for_each_batch(bs, precision):
    learn = on(NATIVE, spied(rows(4 * bs), bs=bs), precision)
    Spy.samples()
    learn.fit(2, 1e-4)
    assert Spy.samples() == 2 * (4 * bs + 16) and learn.mpt.plan.error > 0
    fold = on(NATIVE, spied(rows(4 * bs), bs=bs), precision, plan=learn.mpt.plan)
    fold.fit(2, 1e-4)
    assert Spy.samples() == 2 * (4 * bs + 16)


def test_another_learners_plan_is_followed_and_checked_but_not_timed(clock):
    clock.cost = lambda plan: (1 if plan.precision == "fp32" else 0.5) * (1 + plan.channels_last)
    first = on(NATIVE, toy("cpu", depthwise, images(800)))
    first.fit(3)
    clock.plans.clear()
    fold = on(NATIVE, toy("cpu", depthwise, images(800)), plan=first.mpt.plan)
    seen = watch_dtypes(fold.model[0])
    fold.fit(1)
    assert fold.mpt.plan.key == first.mpt.plan.key and not first.mpt.plan.channels_last
    assert seen == {torch.bfloat16} and not clock.plans
    other_model, other_device = on(NATIVE, toy(), plan=first.mpt.plan), on(OLD, toy(), plan=first.mpt.plan)
    other_model.fit(1), other_device.fit(1)
    assert (other_model.mpt.plan.keep_fp32, other_device.mpt.precision) == (("2",), "fp32")
    for wrong in ({"plan": first.mpt}, {"plan": first.mpt.plan, "precision": "fp16"}):
        with pytest.raises((TypeError, ValueError), match="plan"):
            toy().to_mpt(**wrong)


def test_inference_alone_is_not_timed_and_a_few_predictions_are_stock(clock):
    learn = spied(rows())
    learn.fit(3)
    exact, one = learn.get_preds()[0], [tuple(part[:1] for part in rows())]
    seen = watch_dtypes(on(NATIVE, learn).model[0])
    Spy.samples()
    learn.get_preds(dl=one)
    assert seen == {torch.float32} and Spy.samples() == 1
    seen.clear()
    assert torch.equal(learn.get_preds()[0], exact)
    assert seen == {torch.float32} and Spy.samples() == len(exact)  # too few batches to repay a check
    seen.clear()
    assert_same(learn.get_preds(dl=list(learn.dls.valid) * 32)[0], torch.cat([exact] * 32), 0.02)
    assert seen == {torch.bfloat16} and not learn.mpt.plan.workload.training and not clock.plans
    learn.fit(1)
    assert learn.mpt.plan.workload.training


@pytest.mark.parametrize("factor, kernels", [(0.7, ("depthwise_backward",)), (1.2, ())])
@pytest.mark.parametrize("is_guess", [True, False])
def test_a_kernel_is_kept_only_if_it_is_faster(clock, monkeypatch, factor, kernels, is_guess):
    monkeypatch.setattr(DepthwiseBackward, "is_promising", lambda *args: is_guess)
    clock.cost = lambda plan: (factor if plan.kernels else 1) * (1.2 - 0.2 * plan.channels_last)
    learn = on(OLD, toy("cpu", depthwise, images(800)))
    learn.fit(3)
    assert learn.mpt.plan.kernels == kernels
    assert ("depthwise_backward" in learn.mpt.plan.pin(learn.mpt.options)) == bool(kernels)


def test_a_kernel_that_breaks_the_model_does_not_take_its_precision_with_it(monkeypatch):
    monkeypatch.setattr(DepthwiseBackward, "route", raising(RuntimeError("no such route")))
    learn = on(NATIVE, toy("cpu", depthwise, images()))
    seen = watch_dtypes(learn.model[0])
    learn.fit(1)
    assert seen == {torch.bfloat16} and (learn.mpt.precision, learn.mpt.plan.kernels) == ("bf16", ())
    assert "no such route" in learn.mpt.plan.reasons["kernels"]


class Reads(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(16, 16)

    def forward(self, x):
        return self.rnn(x[None])[0][0]


@pytest.mark.real_device
def test_on_a_card_rnns_get_fp16_and_so_loss_scaling(device):
    learn = on(gpu_named("H100"), toy(device, lambda: mlp(Reads())))
    learn.fit(1)
    assert learn.mpt.precision == "fp16" and learn.mpt.loss_scale > 1


def test_a_trial_of_fp32_inside_an_fp16_fit_is_not_scaled(clock):
    learn, scales = on(gpu_named("V100"), toy(data=LONG), init_scale=64), set()
    learn.fit(
        1,
        cbs=At(
            "after_backward",
            lambda learn: scales.add((learn.mpt.current.execution.plan.precision, learn.mpt.loss_scale)),
            None,
        ),
    )
    assert scales == {("fp16", 64), ("fp32", 1)}


@pytest.mark.parametrize("precision, used", [("auto", False), ("fp32", True)])
def test_a_slower_compiled_model_is_dropped_unless_nothing_may_be_timed(clock, precision, used):
    clock.cost, calls = lambda plan: 2 if plan.compile else 1, []

    def backend(graph, inputs):
        return lambda *args: calls.append(1) or graph(*args)

    learn = toy(data=LONG).to_mpt(precision, compile={"backend": backend})
    learn.fit(1)
    calls.clear()
    learn.fit(1)
    assert bool(calls) == used and ("runs without it" in learn.mpt_report().notes["compile"]) != used


@pytest.mark.parametrize(
    "precision, groups, bs, is_last",
    [("bf16", 1, 8, True), ("fp32", 1, 8, False), ("fp32", 8, 8, True), ("fp32", 1, 32, True)],
)
def test_the_first_guess_of_the_layout_on_a_cpu(precision, groups, bs, is_last):
    def model():
        return convnet().insert(3, nn.Conv2d(8, 8, 5, padding=2, groups=groups))

    learn = toy(model=model, data=images(), bs=bs).to_mpt(precision)
    learn.fit(1)
    assert (learn.mpt.plan.channels_last, learn.mpt.plan.source("channels_last")) == (is_last, "hardware")


@pytest.mark.parametrize("workers, factor, is_used", [(2, 0.5, True), (2, 2, False), (0, 0.5, False)])
def test_steps_leave_cores_to_the_workers_where_that_is_faster(clock, monkeypatch, request, workers, factor, is_used):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    monkeypatch.setattr(defaults, "cpus", 2)
    clock.cost = lambda plan: (factor if plan.kernels else 1) * (1 + (plan.precision != "fp32"))
    learn, threads = toy(data=rows(800)).to_mpt(), {}
    learn.dls.train.fake_l.num_workers = workers
    events = ("after_pred", "before_batch")
    learn.fit(1, cbs=[At(e, lambda learn, e=e: threads.update({e: torch.get_num_threads()}), 99) for e in events])
    assert learn.mpt.plan.kernels == ("half_threads",) * is_used
    assert threads == {"after_pred": 1 if is_used else 2, "before_batch": 2} and torch.get_num_threads() == 2


def test_a_trial_that_loses_on_its_typical_step_claims_no_gain():
    duel = Duel("channels_last", Trial(True, 0.1, 1), Plan.of("fp32", channels_last=True), earlier=1.0)
    duel.old, duel.new = [1.0] * 6, [0.1, 0.1, 1.25, 1.25, 1.25, 1.25]
    plan = duel.outcome(Plan.of("fp32"), batches=100)
    assert not plan.channels_last and "0.80x" in plan.reasons["channels_last"]
