"Callbacks that read and edit anything at any time get stock fastai's weights"

import random
import sys
from functools import partial
from statistics import median

import pytest
import torch
from fastai.layers import ConvLayer, PoolFlatten
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from fastai.optimizer import SGD, Adam, Optimizer
from torch import nn

from support import At, assert_same, flat_weights, mlp, rows, toy, watch_dtypes


def gradient(learn):
    return learn.model[0].weight.grad


def edit_prediction(learn, notes):
    learn.pred = 0.9 * learn.pred + 0.05


def add_penalty(learn, notes):
    learn.loss_grad = learn.loss_grad + 0.01 * learn.model[0].weight.square().sum()


def add_second_view(learn, notes):
    learn.loss_grad = learn.loss_grad + 0.1 * (learn.model(0.5 * learn.x) - learn.pred).square().mean()


def clip_by_hook(learn, notes):
    learn.pred.register_hook(lambda g: g.clamp(-0.1, 0.1))


def backward_of_its_own(learn, notes):
    (0.1 * learn.model(learn.x.flip(0)).mean()).backward()


def scale_held_gradient(learn, notes):
    notes.setdefault("held", gradient(learn)).mul_(0.5)


def sum_gradients(learn, notes):
    notes["sum"] = notes.get("sum", 0) + gradient(learn).square().sum()


def drop_gradient(learn, notes):
    if learn.iter % 3 == 1:
        learn.model[0].bias.grad = None


def shrink_weights(learn, notes):
    learn.model[0].weight.data.mul_(0.99)


def rest_a_layer(learn, notes):
    learn.model[-1].requires_grad_(learn.iter % 4 < 2)


def watch_input(learn, notes):
    if "x" in notes:
        notes["saliency"] = notes.get("saliency", 0) + notes["x"].grad.abs().sum()
    notes["x"] = learn.x.clone().requires_grad_()
    learn.xb = (notes["x"],)


AFTER_BACKWARD = ["after_backward", "before_step"]
ACTIONS = {
    edit_prediction: ["after_pred"],
    add_penalty: ["after_loss", "before_backward"],
    add_second_view: ["after_loss"],
    clip_by_hook: ["after_pred", "after_loss"],
    backward_of_its_own: ["before_batch", "after_loss", *AFTER_BACKWARD],
    scale_held_gradient: AFTER_BACKWARD,
    sum_gradients: [*AFTER_BACKWARD, "after_step", "after_batch"],
    drop_gradient: [*AFTER_BACKWARD, "after_batch"],
    shrink_weights: ["before_batch", *AFTER_BACKWARD, "after_step", "after_batch"],
    rest_a_layer: ["before_batch"],
    watch_input: ["before_batch"],
}


@pytest.mark.parametrize("seed", range(40))
def test_random_callbacks_give_stock_fastais_weights(seed):
    def run(convert):
        pick, notes = random.Random(seed), {}
        actions = pick.sample(list(ACTIONS), pick.randint(1, 4))
        cbs = [
            At(pick.choice(ACTIONS[a]), partial(a, notes=notes), None, pick.choice([-20, 0, 8, 30, 70]))
            for a in actions
        ]
        opt_func = pick.choice([SGD, partial(SGD, mom=0.9), partial(Adam, eps=1e-2)])
        learn = toy(model=lambda: mlp(nn.Linear(16, 16)), data=rows(48), opt_func=opt_func, wd=0.1, cbs=cbs)
        start, seen = flat_weights(learn), watch_dtypes(learn.model[0])
        convert(learn).fit(2)
        return flat_weights(learn) - start, [float(notes.get(key, 0)) for key in ("sum", "saliency")], seen

    stock, expected, _ = run(lambda learn: learn)
    for precision, dtype, tolerance in (
        ("fp32", torch.float32, 1e-4),
        ("fp16", torch.float16, 0.005),
        ("bf16", torch.bfloat16, 0.04),
    ):
        moved, sums, seen = run(partial(Learner.to_mpt, precision=precision, verbose=False))
        assert (moved - stock).norm() < tolerance * stock.norm() and dtype in seen
        assert sums == pytest.approx(expected, rel=tolerance)


@pytest.mark.parametrize(
    "owner, name", [(Learner, "_step"), (Learner, "_backward"), (Optimizer, "step"), (Optimizer, "zero_grad")]
)
@pytest.mark.parametrize("where", ["class", "instance"])
def test_a_patch_runs_in_every_step(mode, monkeypatch, owner, name, where):
    learn, calls = toy().to_mpt(**mode), []
    learn.create_opt()
    target = owner if where == "class" else learn if owner is Learner else learn.opt
    stock = getattr(target, name)
    monkeypatch.setattr(target, name, lambda *args: calls.append(1) or stock(*args))
    learn.fit(2)
    assert len(calls) == 8 and learn.mpt.plan.dtype != torch.float32


@pytest.mark.parametrize("kind", ["module", "weight", "accumulated", "retained"])
def test_every_kind_of_gradient_hook_sees_fp32s_gradient_once(kind):
    def run(convert):
        learn, seen = convert(toy(data=(rows()[0], 10 + rows()[1]), opt_func=SGD)), []
        layer = learn.model[0]
        if kind == "module":
            learn.model[1].register_full_backward_hook(lambda _, given, arriving: seen.append(given[0].norm()))
        elif kind == "weight":
            layer.weight.register_hook(lambda gradient: seen.append(gradient.norm()))
        elif kind == "accumulated":
            layer.weight.register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad.norm()))
        else:
            learn.add_cb(At("after_pred", lambda learn: learn.pred.retain_grad(), None))
            learn.add_cb(At("after_backward", lambda learn: seen.append(learn.pred.grad.norm()), None))
        learn.fit(1)
        return torch.stack(seen), learn

    (ours, learn), (stock, _) = run(lambda learn: learn.to_mpt("fp16")), run(lambda learn: learn)
    assert_same(ours, stock, 0.01)
    assert 1 < learn.mpt.loss_scale < 2**16


@pytest.mark.parametrize("events", [[], AFTER_BACKWARD, ["after_pred", "after_loss", "before_backward", "after_step"]])
@pytest.mark.parametrize("scale", [{}, {"loss_scale": 1024}])
def test_a_later_overflow_loses_no_batch_and_no_callback_sees_it_twice(events, scale):
    def run(convert):
        events_seen, learn = [], convert(toy(data=(x, y), opt_func=SGD, lr=1e-5))
        start, seen = flat_weights(learn), watch_dtypes(learn.model[0]) if events else set()

        def look(event, learn):
            events_seen.append((event, learn.iter, gradient(learn) is None or bool(gradient(learn).isfinite().all())))

        learn.fit(1, cbs=[At(event, partial(look, event), None) for event in events])
        return learn, events_seen, flat_weights(learn) - start, seen

    x, y = rows(48)
    y[24:32] *= 2000
    learn, events_seen, moved, seen = run(lambda learn: learn.to_mpt("fp16", **scale))
    _, expected, stock, _ = run(lambda learn: learn)
    scales = [batch.scale for batch in learn.mpt.history]
    assert learn.mpt.n_skipped == 0 and scales[3] < scales[2] and seen <= {torch.float16}
    assert events_seen == expected and (moved - stock).norm() < 0.005 * stock.norm()
    assert scales[-1] > scales[3] and learn.mpt.plan.keep_fp32 == ("2",)


def test_a_callbacks_call_of_the_model_is_fp32_and_the_losss_is_not(mode):
    learn, seen = toy().to_mpt(**mode), []
    learn.loss_func = lambda output, target: (output - target).square().mean() + 0 * learn.model(learn.x).sum()
    learn.model[0].register_forward_hook(lambda layer, inputs, output: seen.append(output.dtype))
    learn.fit(1, cbs=At("after_loss", lambda learn: learn.model(learn.x), None))
    assert seen[:12] == [learn.mpt.plan.dtype, learn.mpt.plan.dtype, torch.float32] * 4


def test_a_steady_step_makes_half_of_the_calls_of_stock_fastai():
    def calls(convert):
        def model():
            return nn.Sequential(*(ConvLayer(4, 4, 1) for _ in range(52)), PoolFlatten(), nn.Linear(4, 2))

        def count(frame, event, argument):
            nonlocal inside
            if frame.f_code is nn.Sequential.forward.__code__ and event in ("call", "return"):
                inside += 1 if event == "call" else -1
            elif frame.f_code is Learner.one_batch.__code__ and event == "call":
                counts.append(0)
            counts[-1] += not inside and event in ("call", "c_call")

        inside, counts, data = 0, [0], (rows(64, (4, 2, 2))[0], torch.arange(64) % 2)
        learn = convert(toy("cpu", model, data, [part[:8] for part in data], loss_func=CrossEntropyLossFlat()))
        sys.setprofile(count)
        try:
            learn.fit_one_cycle(1)
        finally:
            sys.setprofile(None)
        return median(counts[3:8])

    ours, stock = calls(lambda learn: learn.to_mpt("fp16", init_scale=4)), calls(lambda learn: learn)
    assert ours <= stock / 2
