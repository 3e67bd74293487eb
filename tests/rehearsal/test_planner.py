"The decisions of 'auto', with described hardware and scripted clocks"

import pytest
import torch
from fastai.torch_core import params, set_seed
from torch import nn

from fastai_mpt.hardware.device import describe_cpu, gpu_named
from fastai_mpt.plan.kernels import KERNELS, Kernel
from fastai_mpt.rehearsal import planner, race
from fastai_mpt.rehearsal.stage import Rehearsal
from support import assert_same, convnet, fit_in_16_bits, images, mlp, on, raising, rows, toy, watch_dtypes

NATIVE = describe_cpu("a bf16 CPU", {"amx_bf16"})


@pytest.mark.parametrize(
    "hardware, precision",
    [(NATIVE, "bf16"), (describe_cpu("an old CPU", {"avx2"}), "fp32"), (gpu_named("V100"), "fp16")]
    + [(gpu_named("GTX 1080 Ti"), "fp16"), (gpu_named("GTX 1660"), "fp32"), (gpu_named("A100"), "bf16")],
)
def test_only_the_hardwares_candidate_is_tried(clock, hardware, precision):
    learn = on(hardware, toy())
    seen = watch_dtypes(learn.model[0])
    assert learn.mpt.precision is None
    learn.fit(1)
    assert learn.mpt.precision == precision and seen == {learn.mpt.plan.dtype}
    assert {plan.precision for plan in clock.plans} == {precision, "fp32"}


@pytest.mark.parametrize("cost, precision", [(0.9, "bf16"), (0.97, "fp32"), (1.6, "fp32")])
def test_16_bits_must_win_by_five_percent(clock, cost, precision):
    clock.cost = lambda plan: 1.0 if plan.precision == "fp32" else cost
    learn = on(NATIVE, toy())
    learn.fit(1)
    assert learn.mpt.precision == precision


@pytest.mark.parametrize("failing, precision", [("fp32", "bf16"), ("bf16", "fp32")])
def test_a_candidate_that_runs_out_of_memory_drops_out(clock, failing, precision):
    def cost(plan):
        if plan.precision == failing:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return 1.0

    clock.cost, learn = cost, on(NATIVE, toy())
    learn.fit(1)
    assert learn.mpt.precision == precision and "out of memory" in learn.mpt.plan.reasons["precision"]


@pytest.mark.parametrize("last_is_faster", [True, False])
def test_the_printed_call_pins_the_plan(clock, capsys, last_is_faster):
    clock.cost = lambda plan: (
        (1 if plan.precision == "fp32" else 0.5) * (0.8 if plan.channels_last == last_is_faster else 1)
    )
    raced = on(NATIVE, toy("cpu", convnet, images()), master_weights=True, growth_interval=7)
    raced.fit(2)
    (line,) = capsys.readouterr().out.splitlines()
    assert "2.50x" in line or "2.00x" in line
    assert raced.mpt.plan.channels_last == last_is_faster and len(clock.plans) <= 12
    pinned = eval("learn." + line.partition("To pin: ")[2], {"learn": toy("cpu", convnet, images())})
    assert_same(fit_in_16_bits(pinned, 2), raced)


def test_a_named_precision_and_determinism_ignore_the_clock(clock, monkeypatch):
    clock.cost = lambda plan: 1.0 if plan.precision == "fp32" and not plan.channels_last else 9.0
    named = fit_in_16_bits(on(NATIVE, toy("cpu", convnet, images()), "bf16"), 1)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)  # so that it is put back
    deterministic = on(NATIVE, toy("cpu", convnet, images()))
    set_seed(0, reproducible=True)
    deterministic.fit(1)
    assert_same(named, deterministic)
    assert named.mpt.plan.channels_last and named.mpt.plan.speedup is None


def test_the_plan_is_made_again_only_for_a_much_changed_job(clock):
    learn = on(NATIVE, toy(splitter=lambda model: [params(model[0]), params(model[2])]))

    def plans_again(change):
        change()
        before = len(clock.plans)
        learn.fit(1)
        return len(clock.plans) > before

    assert not plans_again(lambda: learn.lr_find(num_it=6, show_plot=False, suggest_funcs=None))
    assert not plans_again(learn.get_preds)
    assert plans_again(learn.freeze)
    assert not plans_again(lambda: setattr(learn.dls.train, "bs", 10))
    assert plans_again(lambda: setattr(learn.dls.train, "bs", 32))


def test_inference_alone(clock):
    learn = toy()
    learn.fit(3)
    exact = learn.get_preds()[0]
    seen = watch_dtypes(on(NATIVE, learn).model[0])
    assert_same(learn.get_preds()[0], exact, 0.02)
    assert seen == {torch.bfloat16} and not learn.mpt.plan.workload.training
    learn.fit(1)
    assert learn.mpt.plan.workload.training


@pytest.mark.parametrize("factor, kernels", [(0.5, ("depthwise_backward",)), (0.95, ())])
def test_a_kernel_is_chosen_only_if_it_is_clearly_faster(clock, monkeypatch, factor, kernels):
    real = race._layer_seconds
    monkeypatch.setattr(race, "_layer_seconds", lambda *args: real(*args) * 0 + (factor if args[-1] else 1.0))
    clock.cost = lambda plan: 0.5 if plan.channels_last else 1.0
    learn = toy("cpu", lambda: convnet().insert(4, nn.Conv2d(8, 8, 5, padding=2, groups=8)), images())
    on(describe_cpu("an old CPU", ()), learn).fit(1)
    assert learn.mpt.plan.kernels == kernels
    assert ("depthwise_backward" in learn.mpt.plan.pin(learn.mpt.options)) == bool(kernels)


def test_a_kernel_that_breaks_the_model_does_not_take_its_precision_out_of_the_race(clock, monkeypatch):
    monkeypatch.setitem(KERNELS, "broken", Kernel(lambda module: True, raising(RuntimeError("no such route"))))
    monkeypatch.setattr(planner, "choose_kernels", lambda stage, plan, seconds: plan.because("", kernels=("broken",)))
    learn = on(NATIVE, toy())
    seen = watch_dtypes(learn.model[0])
    learn.fit(1)
    assert torch.bfloat16 in seen and (learn.mpt.precision, learn.mpt.plan.kernels) == ("bf16", ())
    assert "no such route" in learn.mpt.plan.reasons["kernels"]


class Reads(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(16, 16)

    def forward(self, x):
        return self.rnn(x[None])[0][0]


def test_on_a_card_rnns_get_fp16_and_so_loss_scaling(clock, device):
    learn = on(gpu_named("H100"), toy(device, lambda: mlp(Reads())))
    learn.fit(1)
    assert learn.mpt.precision == "fp16" and learn.mpt.loss_scale > 1


@pytest.mark.parametrize("precision, used", [("auto", False), ("fp32", True)])
def test_a_slower_compiled_model_is_dropped_unless_nothing_may_be_timed(monkeypatch, precision, used):
    real, calls = Rehearsal.seconds, []
    monkeypatch.setattr(Rehearsal, "seconds", lambda *args: 0 * real(*args) + (2 if len(args) > 2 else 1))

    def backend(graph, inputs):
        return lambda *args: calls.append(1) or graph(*args)

    learn = toy().to_mpt(precision, compile={"backend": backend})
    learn.fit(1)
    calls.clear()
    learn.fit(1)
    assert bool(calls) == used and ("runs without it" in learn.mpt.compiled.outcome) != used


def test_a_few_disturbed_timings_do_not_drop_a_faster_compiled_model(monkeypatch):
    real, compiled_times = Rehearsal.seconds, iter([9, 2, 2, 2, 0.8])
    monkeypatch.setattr(
        Rehearsal, "seconds", lambda *args: 0 * real(*args) + (next(compiled_times) if len(args) > 2 else 1)
    )
    learn = toy().to_mpt(compile={"backend": "eager"})
    learn.fit(1)
    assert "pays for itself" in learn.mpt.compiled.outcome


def test_one_disturbed_timing_does_not_put_the_best_entrant_out(clock):
    bf16_times = iter([0.5, 3.0])
    clock.cost = lambda plan: 1.0 if plan.precision == "fp32" else next(bf16_times, 3.0)
    learn = on(NATIVE, toy(model=lambda: nn.Sequential(nn.Linear(8, 2)), loss_func=lambda y, target: y.square().mean()))
    learn.fit(1)
    assert learn.mpt.precision == "bf16"


class OnlyFp32(nn.Module):
    def forward(self, x):
        return torch.lerp(x, torch.zeros(16), torch.full((16,), 0.5))  # refuses mixed types


def test_a_layer_without_a_16_bit_kernel_stays_in_fp32():
    learn = fit_in_16_bits(toy(model=lambda: mlp(OnlyFp32())).to_mpt("bf16"), 1)
    assert "fails in bf16" in learn.mpt.plan.fp32_layers["1"]


def test_a_type_that_does_not_agree_drops_out(clock):
    def model():  # the difference of two large numbers, in the layer that does most of the work
        layers = nn.Sequential(nn.Linear(8, 64, bias=False), nn.Linear(64, 1))
        layers[0].weight.data -= layers[0].weight.data.mean(1, keepdim=True)
        return layers

    x, y = rows()
    learn = on(NATIVE, toy("cpu", model, (x + 3000, y)))
    learn.fit(1, 1e-9)
    assert learn.mpt.precision == "fp32" and "loss is" in learn.mpt.plan.reasons["precision"]
