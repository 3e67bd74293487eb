"A batch that fp32 trains on is trained on, and a program that stock fastai runs, runs"

import copy
import gc
import os
import random
import signal
import sys
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from fastai.callback.training import GradientAccumulation
from fastai.learner import Learner
from fastai.optimizer import SGD
from torch import nn

from fastai_mpt import NonFiniteError
from support import (
    At,
    assert_at_rest,
    assert_same,
    convnet,
    fit_in_16_bits,
    flat_weights,
    images,
    mlp,
    raising,
    rows,
    toy,
    watch_dtypes,
    with_batchnorm,
    without_batch,
)

pytestmark = pytest.mark.filterwarnings("ignore:to_mpt")


def moved(learn, *args, **kwargs):
    start = flat_weights(learn)
    learn.fit(*args, **kwargs)
    return flat_weights(learn) - start


def assert_near(got, wanted, tolerance=0.02):
    assert (got - wanted).norm() <= tolerance * wanted.norm()


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("extra", [lambda p: p[:0].mean(), lambda p: torch.tensor(torch.inf)])
def test_a_loss_that_is_not_finite_with_gradients_that_are_is_trained_on(device, precision, extra):
    def make():
        return toy(device, loss_func=lambda p, y: F.mse_loss(p, y) + extra(p), opt_func=SGD)

    learn = make().to_mpt(precision)
    assert_near(moved(learn, 1), moved(make(), 1))
    assert learn.mpt.n_skipped == 0 and learn.mpt.precision == precision and not learn.recorder.losses[0].isfinite()


def with_outlier(n=48):
    "Batch 3 overflows in fp16 alone"
    x, y = rows(n)
    x[24:32] *= 1e6
    return x, y


class Refills:
    def __init__(self, loader):
        self.batches = list(loader)

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        buffers = [torch.empty_like(part) for part in self.batches[0]]
        for batch in self.batches:
            yield tuple(buffer.copy_(part) for buffer, part in zip(buffers, batch, strict=True))


class Overwrites(nn.Module):
    def forward(self, x):
        return x.mul_(2) if x.abs().max() > 1e3 else x


@pytest.mark.parametrize("how", ["loader", "model"])
def test_a_batch_runs_again_on_its_own_inputs_and_the_next_stays_whole(how):
    def make():
        first = Overwrites() if how == "model" else nn.Dropout(0.2)
        learn = toy(model=lambda: mlp(nn.LayerNorm(16)).insert(0, first), data=with_outlier(), opt_func=SGD)
        if how == "loader":
            learn.dls.loaders[0] = Refills(learn.dls.train)
        return learn

    learn = make().to_mpt("fp16")
    assert_near(moved(learn, 1), moved(make(), 1))
    assert learn.mpt.n_skipped == 0 and "1" in learn.mpt.plan.keep_fp32


def test_random_draws_stay_fastais_when_a_batch_runs_again_after_the_next_was_fetched():
    def draws(convert):
        learn, drawn = toy(model=lambda: mlp(nn.LayerNorm(16), nn.Dropout()), data=with_outlier()), []
        learn.dls.train.after_batch = lambda batch: (
            drawn.append((float(torch.rand(())), learn.pct_train, learn.train_iter)) or batch
        )
        convert(learn).fit(2)
        return drawn

    assert draws(lambda learn: learn.to_mpt("fp16")) == draws(lambda learn: learn)


@pytest.mark.parametrize("outliers", [[0], [0, 1], [3]])
def test_outliers_do_not_set_the_scale_for_long(outliers):
    x, y = rows(64)
    for batch in outliers:
        y[8 * batch] = 1e7
    learn = toy(data=(x, y), loss_func=lambda p, y: 0.01 * F.mse_loss(p, y), opt_func=SGD, lr=1e-12)
    scales = [batch.scale for batch in fit_in_16_bits(learn.to_mpt("fp16"), 1).mpt.history]
    assert learn.mpt.n_skipped == 0 and scales[outliers[0]] < 64 and scales[outliers[-1] + 2] >= 2**14


@pytest.mark.parametrize("cbs", [list, lambda: [At("after_pred", id, None)]])
def test_lr_find_goes_past_rows_that_only_fp16_minds(cbs):
    x, y = rows(160)
    x[32:56] *= 1e6
    learn, stock = (toy(model=lambda: mlp(nn.LayerNorm(16)), data=(x, y), cbs=cbs()) for _ in "ab")
    for each in (learn.to_mpt("fp16"), stock):
        each.lr_find(end_lr=0.01, num_it=20, stop_div=False, show_plot=False, suggest_funcs=None)
    assert_same(*(torch.stack(each.recorder.losses) for each in (learn, stock)), 0.01)


def test_a_graph_that_was_kept_for_a_callback_is_freed():
    kept, activations = [], []
    learn = toy(data=rows(64), cbs=At("after_pred", lambda learn: kept.append(learn.pred), None)).to_mpt("fp16")
    learn.model[1].register_forward_hook(lambda *call: activations.append(weakref.ref(call[2].untyped_storage())))
    fit_in_16_bits(learn, 1)
    gc.collect()
    assert len(kept) == 8 and kept[-1].grad_fn and not any(activation() for activation in activations)


class Keeps(nn.Sequential):
    def forward(self, x):
        hidden = self[0](x)
        if self.training and self.keeps:
            self.hidden = hidden
        return nn.Sequential(*list(self)[1:])(hidden)


USES = {
    "view": lambda model, x: model.hidden.view(len(x), -1).float().square().mean(),
    "layer": lambda model, x: model[3](model.hidden).mean(),
    "lerp": lambda model, x: model.hidden.lerp(torch.zeros_like(model.hidden, dtype=torch.float32), 0.5).mean(),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("place", ["callback", "loss"])
def test_code_that_meets_an_activation_later_in_a_fit_runs(use, place):
    def make():
        learn = toy("cpu", lambda: Keeps(*convnet()), images(), opt_func=SGD)
        learn.add_cb(At("before_batch", lambda learn: setattr(learn.model, "keeps", learn.epoch > 0), None))

        def extra():
            return USES[use](learn.model, learn.x) if learn.training and learn.epoch else 0

        if place == "loss":
            learn.loss_func = lambda p, y: F.mse_loss(p, y) + extra()
        else:
            learn.add_cb(At("after_loss", lambda learn: setattr(learn, "loss_grad", learn.loss_grad + extra()), None))
        return learn

    learn = make().to_mpt("bf16")
    assert_near(moved(learn, 2), moved(make(), 2), 0.05)
    assert learn.mpt.precision == "bf16" and learn.mpt.plan.channels_last


def test_a_callbacks_own_error_is_raised_as_it_is():
    learn = toy(cbs=At("after_loss", lambda learn: learn.pred.view(3, 5))).to_mpt("bf16")
    with pytest.raises(RuntimeError, match="is invalid for input of size 8"):
        learn.fit(1)


class OwnBatch(Learner):
    def _do_one_batch(self):
        self.pred = self.model(2 * self.x)
        self("after_pred")
        self.loss = self.loss_grad = self.loss_func(self.pred, self.y)
        self("after_loss")
        if self.training:
            self._do_grad_opt()


class OwnUpdate(Learner):
    def _do_grad_opt(self):
        (3 * self.loss_grad).backward()
        self.opt.step()
        self.opt.zero_grad()


class AroundOurs(Learner):
    def _do_one_batch(self):
        self.xb = (-self.x,)
        super()._do_one_batch()


@pytest.mark.parametrize("kind", [OwnBatch, OwnUpdate, AroundOurs])
def test_a_learner_keeps_its_own_batch_with_16_bits_the_scale_and_skipping(device, mode, kind):
    def make(data):
        learn = toy(device, with_batchnorm, data, loss_func=lambda p, y: 1e-6 * F.mse_loss(p, y), opt_func=SGD, lr=1e4)
        learn.__class__ = kind
        return learn

    x, y = rows(40)
    x[17, 0] = torch.nan
    learn, seen = make((x, y)), set()
    layer = watch_dtypes(learn.to_mpt(mode["precision"], master_weights=mode["master_weights"]).model[0])
    look = At("after_loss", lambda learn: seen.add("forward" in vars(learn.model)), None)
    assert_near(moved(learn, 1, cbs=look), moved(make(without_batch(rows(40), 2)), 1), 0.05)
    assert layer == {learn.mpt.plan.dtype} != {torch.float32} and seen == {False} and learn.mpt.n_skipped == 1
    assert_at_rest(learn)


def test_a_learner_with_its_own_batch_has_layers_that_overflow_moved():
    learn = toy(model=lambda: mlp(nn.LayerNorm(16)), data=with_outlier())
    learn.__class__ = OwnBatch
    assert fit_in_16_bits(learn.to_mpt("fp16"), 1).mpt.n_skipped == 0 and "0" in learn.mpt.plan.keep_fp32


class Mixing(Learner):
    "It draws, and changes the targets and the model, before it calls the model"

    def _do_one_batch(self):
        share = torch.rand(())
        self.yb = (share * self.y,)
        self.model.gain = 1 + float(share)
        self.pred = self.model(share * self.x)
        self.loss = self.loss_grad = self.loss_func(self.pred, self.y)
        if self.training:
            self._do_grad_opt()


class Viewing(nn.Sequential):
    def __init__(self):
        super().__init__(nn.LeakyReLU(0.5, inplace=True), nn.Conv2d(3, 4, 3), nn.Dropout(), nn.Linear(64, 1))

    def forward(self, x):
        features = self[1](self[0](x))
        return self.gain * self[3](self[2](features.view(len(x), -1)))


class Differentiating(Viewing):
    def forward(self, x):
        slope = torch.func.grad(lambda x: x.sin().sum())(x)
        return self.gain * self[3](self[2](self[1](slope).flatten(1)))


@pytest.mark.parametrize("model", [Viewing, Differentiating])
def test_the_models_call_in_a_batch_of_the_learners_own_runs_again_unnoticed(model):
    def run(convert):
        learn = toy(model=model, data=images(), opt_func=SGD)
        learn.__class__ = Mixing
        return convert(learn), moved(learn, 1), torch.rand(())

    (learn, ours, drawn), (_, stock, expected) = run(lambda learn: learn.to_mpt("bf16")), run(lambda learn: learn)
    assert_near(ours, stock, 0.05)
    assert drawn == expected and not torch.equal(ours, stock) and learn.mpt.precision == "bf16"


def test_a_batch_of_the_learners_own_runs_in_parts_under_a_ceiling():
    def make():
        blocks = (nn.Sequential(nn.Linear(16, 256), nn.Tanh(), nn.Linear(256, 16)) for _ in range(3))
        learn = toy(model=lambda: mlp(*blocks), data=rows(1024), bs=512, opt_func=SGD)
        learn.__class__ = OwnBatch
        return learn

    learn = make().to_mpt("fp32", memory="1.5 MB")
    assert_near(moved(learn, 1), moved(make(), 1), 1e-4)
    assert 0 < learn.mpt.plan.part_size < 512


def test_what_a_learners_own_code_spoils_before_the_models_call_is_dropped_too():
    class Peeking(OwnBatch):
        def _do_one_batch(self):
            self.model[:2](self.x)
            super()._do_one_batch()

    x, y = rows()
    x[9, 0] = torch.nan
    learn = toy(model=with_batchnorm, data=(x, y))
    learn.__class__ = Peeking
    assert fit_in_16_bits(learn.to_mpt("bf16"), 1).mpt.n_skipped == 1
    assert_at_rest(learn)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("event", ["before_batch", "after_pred", "before_backward", "after_step"])
def test_a_copy_that_is_made_in_mid_fit_can_be_scripted(event):
    copies = []
    learn = toy("cpu", lambda: convnet().insert(3, nn.Dropout()), images()).to_mpt("bf16", master_weights=True)
    learn.fit(1, cbs=At(event, lambda learn: copies.append(torch.jit.script(copy.deepcopy(learn.model)))))
    assert copies[0](images()[0]).dtype == torch.float32 and learn.mpt.plan.keep_fp32


def test_to_fp32_leaves_frozen_layers_in_fp32_too():
    learn = toy(model=lambda: mlp(nn.BatchNorm1d(16)).bfloat16())
    learn.model[:2].requires_grad_(False)
    learn.to_mpt("bf16").fit(1)
    assert learn.model[0].weight.dtype == torch.bfloat16
    learn.to_fp32().fit(1)
    assert {t.dtype for t in learn.model.state_dict().values() if t.is_floating_point()} == {torch.float32}


@pytest.mark.parametrize("when", ["between fits", "within a fit"])
def test_a_batch_is_not_split_once_dropout_is_on(when):
    def run(convert):
        blocks = [nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(4)]
        learn = convert(toy(model=lambda: mlp(nn.Dropout(0.0), *blocks), data=rows(1024), bs=512, opt_func=SGD))
        turn_on = At(
            "before_batch", lambda learn: setattr(learn.model[1], "p", 0.5), 3 if when == "within a fit" else 0
        )
        learn.fit(1)
        sizes.append(learn.mpt.plan.part_size if hasattr(learn, "mpt") else None)
        learn.fit(3, cbs=turn_on)
        return flat_weights(learn)

    sizes, results = [], []
    for convert in (lambda learn: learn.to_mpt("fp32", memory="150kB"), lambda learn: learn):
        torch.manual_seed(0)
        results.append(run(convert))
    assert_same(*results, 1e-6)
    assert sizes[0] > 0


class NoKernel(nn.Linear):
    def forward(self, x):
        if torch.is_autocast_enabled(x.device.type):
            raise RuntimeError("GET was unable to find an engine to execute this computation")
        return super().forward(x)


@pytest.mark.parametrize("others", [nn.Identity, partial(nn.BatchNorm1d, 16)])
def test_a_layer_that_cudnn_has_no_kernel_for_moves_to_fp32_without_savings(others):
    learn = fit_in_16_bits(toy(model=lambda: mlp(NoKernel(16, 16), others())).to_mpt("bf16"), 1)
    plan = learn.mpt.plan
    assert "1" in plan.keep_fp32 and (plan.memory, plan.part_size, learn.mpt.n_skipped) == (None, 0, 0)


class Slope(nn.Module):
    "Finite, with an infinite slope at 0"

    def forward(self, x):
        return (x * (x > 0)).sqrt()


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_nan_gradient_names_its_layer(precision):
    with pytest.raises(NonFiniteError, match=r"backward pass of layer '2' \(Slope\)"):
        toy(model=lambda: mlp(nn.Identity(), Slope(), nn.Identity())).to_mpt(precision, on_nonfinite="raise").fit(1)


@pytest.mark.parametrize(
    "part, cause", [(0, "input tensor 0.*item 9"), (1, "target tensor 0.*item 9"), (None, r"mul\(\) gave NaN")]
)
def test_a_validation_loss_that_is_nan_gets_one_line(device, part, cause):
    valid = rows(16)
    if part is not None:
        valid[part][9, 0] = torch.nan

    def loss(p, y):
        return F.mse_loss(p, y) * (torch.nan if part is None and learn.iter == 1 and not learn.training else 1)

    learn = toy(device, valid=valid, loss_func=loss).to_mpt("bf16")
    with pytest.warns(UserWarning, match=f"validation loss is not finite, because in batch 1, {cause}"):
        learn.fit(1)


@pytest.mark.parametrize("view", [lambda table: table[:8], lambda table: table[8:].view(8)[:, None]])
def test_a_view_of_a_weight_still_trains_after_ctrl_c(view):
    class Sliced(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Parameter(torch.randn(16, 1))
            self.used = view(self.table)

        def forward(self, x):
            return x @ self.used

    learn = toy(model=Sliced, opt_func=SGD, wd=0.0).to_mpt("fp32")
    with pytest.raises(KeyboardInterrupt):
        learn.fit(1, cbs=At("after_loss", raising(KeyboardInterrupt)))
    assert moved(learn, 1).any()


def test_the_model_is_at_most_fourteen_frames_below_the_loop():
    class Deep(nn.Sequential):
        def forward(self, x):
            frame, depth = sys._getframe(), 0
            while frame.f_code.co_name != "all_batches":
                frame, depth = frame.f_back, depth + 1
            depths.append(depth)
            return super().forward(x)

    depths = []
    learn = toy("cpu", lambda: Deep(*convnet()), images()).to_mpt("bf16")
    learn.fit(1)
    assert learn.mpt.plan.channels_last and depths[3] <= 14


def interrupted_at(learn, target):
    "Fit, with a real SIGINT at the `target`th line that the package runs, or torch's code for modes and autocast"
    lines, files = 0, ("/fastai_mpt/", "autocast_mode", "torch/overrides", "_python_dispatch")

    def trace(frame, event, argument):
        nonlocal lines
        if not any(part in frame.f_code.co_filename for part in files):
            return None
        lines += event == "line"
        if event == "line" and lines == target:
            sys.settrace(None)
            signal.raise_signal(signal.SIGINT)
        return trace

    sys.settrace(trace)
    try:
        learn.fit(1)
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(None)
    return lines


@pytest.mark.parametrize("is_heard", [False, True])
def test_seeded_interrupts_of_a_fit_with_a_nan_batch_leave_no_trace(is_heard, request):
    "INTERRUPTS=500 gives a thousand"
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(partial(signal.signal, signal.SIGINT, handler))
    x, y = images(32)
    x[17, 0, 0, 0] = torch.nan
    learn = toy("cpu", convnet, (x, y), images(8)).to_mpt("fp16", master_weights=is_heard, verbose=False)
    fit_in_16_bits(learn, 1)
    if is_heard:  # not `fit(cbs=)`: fastai itself leaves those behind if Ctrl-C lands while it adds or removes them
        learn.add_cbs([At("after_pred", id, None), GradientAccumulation(8)])
    lines = interrupted_at(learn, 0)
    for target in random.Random(0).sample(range(1, lines), int(os.environ.get("INTERRUPTS", 40))):
        interrupted_at(learn, target)
        assert_at_rest(learn)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler and not learn.mpt.fitting
        assert {state["step"] for state in learn.opt.state.values()} == {int(learn.model[1].num_batches_tracked)}
    assert moved(learn, 1).any() and learn.mpt.precision == "fp16"
