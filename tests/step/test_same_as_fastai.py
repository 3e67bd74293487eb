"Random small models, optimizers and callbacks: fp32 gives what stock fastai gives, and 16 bits stay close"

import copy
import random
from contextlib import suppress
from functools import partial

import numpy as np
import pytest
import torch
from fastai import optimizer
from fastai.callback.core import Callback
from fastai.callback.training import GradientAccumulation, GradientClip
from fastai.torch_core import set_seed
from timm.layers import Conv2dSame
from torch import nn

from fastai_mpt.callback.operations import operations_of
from fastai_mpt.core.hardware import gpu_named
from fastai_mpt.core.snapshot import SMALL, Snapshot
from support import (
    At,
    assert_at_rest,
    assert_same,
    fit_in_16_bits,
    flat_weights,
    mlp,
    on,
    raising,
    rows,
    toy,
    watch_dtypes,
    with_batchnorm,
    without_batch,
)

OPTIMIZERS = [
    optimizer.SGD,
    partial(optimizer.SGD, mom=0.9),
    partial(optimizer.Adam, eps=1e-2),
    partial(optimizer.RMSProp, eps=1e-2),
]
EVENTS = "before_batch after_pred after_loss before_backward after_backward before_step after_step after_batch".split()


def random_learner(seed):
    pick = random.Random(seed)
    shape, width = (pick.choice([1, 3]), pick.randint(1, 7), pick.randint(1, 7)), pick.choice([3, 8, 17])

    def model():
        size = pick.choice([1, 3, 5])
        layers = [nn.Conv2d(shape[0], width, size, pick.choice([1, 2]), size // 2)]
        extras = [
            nn.Tanh(),
            nn.Dropout(0.2),
            nn.Conv2d(width, width, 3, 2, 1, groups=width),
            nn.GroupNorm(1, width),
            nn.ELU(inplace=True),
        ]
        layers += extras[-1:] + pick.sample(extras[:-1], 2)
        first, second = nn.Linear(width, width), nn.Linear(width, width)
        if pick.random() < 0.4:
            second.weight = first.weight
        elif pick.random() < 0.5:
            first.weight = nn.Parameter(torch.randn(width, 2 * width)[:, ::2] / 4)
        first.requires_grad_(pick.random() < 0.8)
        return nn.Sequential(
            *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), first, nn.Tanh(), second, nn.Linear(width, 1)
        )

    callbacks = pick.sample([GradientAccumulation(12), GradientClip(0.5), Callback()], pick.randint(0, 2))
    learn = toy(
        "cpu",
        model,
        rows(pick.randint(24, 37), shape),
        bs=pick.choice([5, 8]),
        shuffle=True,
        opt_func=pick.choice(OPTIMIZERS),
        cbs=callbacks,
        wd=0.1,
        lr=0.002,
    )
    return learn, At(pick.choice(EVENTS), raising(KeyboardInterrupt), pick.randint(3, 9), order=20)


@pytest.mark.parametrize("seed", range(30))
def test_a_random_fit_with_an_interrupt(seed):
    def run(convert):
        learn, interrupt = random_learner(seed)
        start, seen = flat_weights(learn), set()
        learn.model[1].forward = partial(lambda inner, x: seen.add(x.dtype) or inner(x), learn.model[1].forward)
        with suppress(KeyboardInterrupt):
            convert(learn).fit(2, cbs=interrupt)
        return flat_weights(learn) - start, seen

    (stock, _), (exact, _) = run(lambda learn: learn), run(lambda learn: learn.to_mpt("fp32"))
    assert (exact - stock).norm() < 1e-3 * stock.norm()
    precision, dtype = [("bf16", torch.bfloat16), ("fp16", torch.float16)][seed % 2]
    low, seen = run(lambda learn: learn.to_mpt(precision, **({"loss_scale": 64} if seed % 2 else {})))
    assert dtype in seen and 0 < (low - stock).norm() < 0.1 * stock.norm()


@pytest.mark.parametrize("layer", [partial(nn.Conv2d, padding=1), partial(nn.Conv2d, padding=1, groups=16), Conv2dSame])
@pytest.mark.parametrize("masters", [False, True])
def test_a_strided_convolution_on_a_narrow_input_computes_in_fp32(layer, masters):
    learn = toy("cpu", lambda: nn.Sequential(layer(16, 16, 3, 2), nn.Flatten(), nn.Linear(16, 1)), rows(16, (16, 1, 1)))
    fit_in_16_bits(learn.to_mpt("bf16", master_weights=masters), 1)
    with operations_of(learn.model) as ops:
        learn.fit(
            1,
            cbs=At(
                "before_step",
                lambda learn: assert_same(learn.model[0].weight.grad[..., 0].abs().sum(), torch.tensor(0.0)),
                None,
            ),
        )
    assert [op.dtype for op in ops if op.kind == "conv"][:4] == [torch.float32] * 4


def test_optimizer_state_of_another_shape_is_fastais_error():
    learn = toy().to_mpt("fp32")
    learn.fit(1)
    learn.model[0].weight.data, learn.model[0].bias.data = torch.zeros(5000, 8), torch.zeros(5000)
    learn.model[2].weight.data = torch.zeros(1, 5000)
    learn.model.zero_grad()
    with pytest.raises(RuntimeError, match="must match the size"):
        learn.fit(1)


class Stateful(nn.Sequential):
    def __init__(self):
        super().__init__(*mlp())
        self.taps = taps = {}
        self.notes = type("Notes", (), {"calls": 0})()
        self.deep, self.counts, self.rng = {"a": [{"n": 0}, [0] * 999]}, np.zeros(2), np.random.default_rng(0)
        self.register_buffer("queue", torch.zeros(2 * SMALL))
        self[0].register_forward_hook(lambda module, inputs, output: taps.update(first=output))

    def forward(self, x):
        self.notes.calls += 1
        self.deep["a"][0]["n"] += 1
        self.deep["a"][1][5] += 1
        self.counts += self.rng.random()
        self.queue.data[:8] += x.mean()
        return super().forward(x) + self.taps["first"].mean()

    def state(self):
        return self.notes.calls, self.deep, self.counts.tolist(), self.queue[:9].tolist()


def test_checks_and_analyses_leave_nested_state_alone_and_containers_keep_their_identity(mode):
    stock, learn = toy(model=Stateful), toy(model=Stateful).to_mpt(**mode)
    taps = learn.model.taps
    stock.fit(1)
    fit_in_16_bits(learn, 1).check_numerics(), learn.mpt_compare(1), learn.check_shapes(), learn.bs_find(max_bs=4)
    assert learn.model.state() == stock.model.state()
    assert learn.model.taps is taps and taps["first"].dtype == torch.float32


@pytest.mark.filterwarnings("ignore:.*skipped")
def test_a_large_buffer_is_copied_only_if_it_changes(monkeypatch):
    x, y = rows()
    x[1, 0] = torch.nan
    learn, copied, real = toy(model=Stateful, data=(x, y)).to_mpt("fp32"), set(), Snapshot.capture
    learn.model.register_buffer("table", torch.zeros(2 * SMALL + 1))

    def capture(snapshot):
        copied.update(copy.shape for _, copies in real(snapshot).groups for copy in copies)
        return snapshot

    monkeypatch.setattr(Snapshot, "capture", capture)
    learn.fit(2)
    assert learn.model.queue.isfinite().all() and learn.mpt.n_skipped == 2
    assert learn.model.queue.shape in copied and learn.model.table.shape not in copied


@pytest.mark.filterwarnings("ignore:.*skipped")
@pytest.mark.parametrize("size", [8, 2 * SMALL])
@pytest.mark.parametrize("owner", ["model", "callback"])
def test_a_teacher_that_a_callback_starts_to_move_later_is_rolled_back(size, owner):
    def run(data):
        teacher = nn.Linear(size, 1).requires_grad_(False)
        nn.init.zeros_(teacher.weight)
        learn = toy(data=data).to_mpt("bf16")
        mover = At("after_pred", lambda learn: learn.iter and teacher.weight.data.add_(learn.x.mean()), None)
        (learn.model[0] if owner == "model" else mover).teacher = teacher
        fit_in_16_bits(learn, 1, cbs=mover)
        return teacher.weight

    x, y = rows(64)
    x[49, 0] = torch.nan
    assert_same(run((x, y)), run(without_batch(rows(64), 6)))


@pytest.mark.parametrize("as_buffer", [False, True])
def test_a_nan_that_is_only_logged_drops_no_batch(mode, as_buffer):
    class Logs(nn.Sequential):
        def forward(self, x):
            self.rare = x[x > 3].mean()
            return super().forward(x)

    learn = toy(model=lambda: Logs(*mlp())).to_mpt(**mode)
    if as_buffer:
        learn.model.register_buffer("rare", torch.zeros(()))
    assert fit_in_16_bits(learn, 2).mpt.n_skipped == 0 and learn.model.rare.isnan()


def test_frozen_16_bit_weights_stay_as_they_are(mode):
    def model():
        layers = mlp(nn.LayerNorm(16), nn.Linear(16, 16))
        layers[:2].bfloat16().requires_grad_(False)
        return layers

    for arguments in (mode, {"precision": "fp32"}):
        learn = toy(model=model).to_mpt(**arguments)
        seen, place = watch_dtypes(learn.model[2]), learn.model[0].weight.data_ptr()
        learn.fit(6)
        assert seen == {learn.mpt.plan.dtype} and learn.recorder.losses[-1] < learn.recorder.losses[0]
        assert (learn.model[0].weight.data_ptr(), learn.model[1].weight.dtype) == (place, torch.bfloat16)


def test_after_ctrl_c_what_callbacks_did_stays_and_a_batch_is_whole():
    def change(learn):
        learn.model, learn.loss_func = copy.deepcopy(learn.model), nn.L1Loss()
        learn.create_opt()

    for event, batches in (("before_step", 2), ("after_step", 3), ("after_batch", 3)):
        learn = toy(model=with_batchnorm).to_mpt("bf16")
        original, note = learn.model, At("after_loss", lambda learn: setattr(learn.model[1], "momentum", 0.3), 2)
        with pytest.raises(KeyboardInterrupt):
            learn.fit(1, cbs=[At("before_batch", change, 1), note, At(event, raising(KeyboardInterrupt), 2, order=20)])
        assert learn.model is not original and type(learn.loss_func) is nn.L1Loss and learn.model[1].momentum == 0.3
        assert learn.model[1].num_batches_tracked == batches == 1 + learn.opt.state[learn.model[0].weight]["step"]


def test_weights_that_are_added_later_or_held_by_no_module_get_unscaled_gradients():
    def run(convert):
        learn, loose, added = convert(toy(opt_func=optimizer.SGD)), torch.ones(1, requires_grad=True), nn.Linear(1, 1)
        learn.loss_func = lambda output, target: nn.functional.mse_loss(output * loose, target)
        learn.fit(1, cbs=At("before_batch", lambda learn: learn.model.append(added), 2))
        return loose.grad, added.weight.grad

    assert_same(run(lambda learn: learn.to_mpt("fp16", init_scale=256)), run(lambda learn: learn), 0.01)


@pytest.mark.filterwarnings("ignore:.*skipped")
def test_a_second_backward_pass_is_said_to_be_unscaled_and_its_nan_never_reaches_the_weights():
    def again(learn):
        (learn.pred.sum() * (torch.nan if learn.iter == 2 else 1)).backward(retain_graph=True)

    learn = toy().to_mpt("fp16", init_scale=64)
    with pytest.warns(UserWarning, match="loss scale cannot cover") as caught:
        fit_in_16_bits(learn, 1, cbs=At("after_loss", again, None, order=20))
    assert [step.skipped for step in learn.mpt.history] == [None, None, "backward", None]
    assert sum("cannot cover" in str(warning.message) for warning in caught) == 1
    assert_at_rest(learn)


@pytest.mark.parametrize("event", ["after_pred", "before_backward"])
def test_auto_leaves_fp16_when_a_backward_pass_escapes_the_scale(event):
    found = []

    def probe(learn):
        found.append(torch.autograd.grad(1e-9 * learn.pred.sum(), learn.model[0].weight, retain_graph=True)[0])

    learn = on(gpu_named("V100"), toy())
    with pytest.warns(UserWarning, match="(?s)loss scale cannot cover.*to_mpt\\('fp32'"):
        learn.fit(1, cbs=At(event, probe, None))
    assert [bool(gradient.any()) for gradient in found] == [False, True, True, True]
    assert (learn.mpt.precision, learn.mpt.n_skipped) == ("fp32", 0)


def test_a_gradient_that_vanishes_is_called_an_underflow():
    def normalise(learn):
        learn.model[0].weight.grad /= learn.model[0].weight.grad.abs().max()

    learn = toy(loss_func=lambda p, t: 1e-14 * nn.functional.mse_loss(p, t)).to_mpt("fp16", init_scale=64)
    with pytest.warns(UserWarning, match="gradients were not finite at a loss scale of 64"):
        learn.fit(1, cbs=At("after_backward", normalise, None))
    assert learn.mpt.loss_scale == 64
    text = str(learn.mpt_compare(1, emulated=True))
    assert "underflow" in text and "overflow" not in text


def test_an_unused_lazy_layer_does_not_keep_the_plan_away():
    set_seed(0)
    learn = toy().to_mpt("bf16")
    learn.model[0].spare = nn.LazyLinear(3)
    assert fit_in_16_bits(learn, 1).mpt.plan.error > 0 and learn.check_numerics().layers


def test_a_callback_finds_zero_gradients_between_steps_and_may_add_to_them():
    def run(convert):
        learn, norms = convert(toy(opt_func=optimizer.SGD)), []
        look = At("after_batch", lambda learn: norms.append(float(learn.model[0].weight.grad.norm())), None)
        learn.fit(1, cbs=[look, At("before_backward", lambda learn: learn.model[0].weight.grad.add_(1), 2)])
        return flat_weights(learn), norms

    assert_same(run(lambda learn: learn.to_mpt("fp32")), run(lambda learn: learn), 1e-6)
