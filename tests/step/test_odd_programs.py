"Programs that stock fastai runs, and that few people write"

import pickle

import pytest
import torch
import torch.nn.functional as F
from fastai.callback.core import Callback, CancelBatchException
from fastai.learner import Learner
from fastai.optimizer import SGD
from torch import nn

from fastai_mpt import MemoryMeter
from support import At, assert_at_rest, assert_same, fit_in_16_bits, flat_weights, mlp, rows, toy, watch_dtypes

pytestmark = pytest.mark.filterwarnings("ignore:to_mpt")


def as_in_fastai(make, *arguments, tolerance=2e-3, **options):
    learn, stock = make().to_mpt(*arguments, **options), make()
    for each in (learn, stock):
        torch.manual_seed(0)
        each.fit(2)
    torch.testing.assert_close(flat_weights(learn), flat_weights(stock), rtol=tolerance, atol=tolerance)
    assert learn.final_record[1] == pytest.approx(stock.final_record[1], rel=10 * tolerance)
    return learn, stock


def with_own_batch(step, **arguments):
    def do_one_batch(learn):
        learn.pred = learn.model(*learn.xb)
        losses = F.mse_loss(learn.pred, learn.y, reduction="none")
        if learn.training:
            step(learn, losses)
            learn.opt.step()
            learn.opt.zero_grad()
        learn.loss = losses.mean().detach()

    learn = toy(opt_func=SGD, **arguments)
    learn.__class__ = type("Own", (Learner,), {"_do_one_batch": do_one_batch})
    return learn


STEPS = {
    "one value": lambda learn, losses: losses.mean(0).backward(),
    "a vector": lambda learn, losses: losses.backward(torch.full_like(losses, 1 / 8)),
}


@pytest.mark.parametrize("step", STEPS)
def test_a_learners_own_backward_pass_finds_its_scale_for_any_shape(step):
    x, y = rows()
    learn, _ = as_in_fastai(lambda: with_own_batch(STEPS[step], data=(x, 9 * y)), "fp16")
    assert [batch.skipped for batch in learn.mpt.history] == [None] * 8 and 1 < learn.mpt.loss_scale < 2**16


def test_a_learners_own_code_need_not_set_loss_grad():
    as_in_fastai(lambda: with_own_batch(lambda learn, losses: torch.autograd.backward([losses.mean()])), "bf16")


def test_a_callback_may_give_the_loss_and_cancel_the_batch():
    def cancel(learn):
        learn.loss = learn.pred.mean()
        raise CancelBatchException

    as_in_fastai(lambda: toy(opt_func=SGD, cbs=At("after_pred", cancel, 0)), "bf16")


def test_an_overflow_that_a_learners_own_code_hides_costs_one_batch():
    learn = with_own_batch(lambda learn, losses: (losses.mean() + 1e-9 * learn.model(1e6 * learn.x).mean()).backward())
    with pytest.warns(UserWarning, match="not finite in fp16, and the Learner's own code cannot run it again"):
        learn.to_mpt("fp16").fit(2)
    assert learn.mpt.n_skipped == 1 and learn.mpt.precision == "fp32"


class Encodes(Callback):
    def before_fit(self):
        self.encoder = nn.Linear(8, 8)
        self.learn.opt = SGD([*self.model.parameters(), *self.encoder.parameters()], lr=0.001)

    def before_batch(self):
        self.learn.xb = (self.encoder(self.x).tanh(),)


def test_inputs_with_a_graph_can_run_again():
    x, y = rows()
    y[16:24] += 100
    learn, stock = as_in_fastai(lambda: toy(data=(x, y), cbs=Encodes(), lr=0.001), "fp16")
    torch.testing.assert_close(learn.encodes.encoder.weight, stock.encodes.encoder.weight, rtol=0, atol=1e-3)
    assert learn.mpt.history[2].scale < learn.mpt.history[1].scale
    x[17, 0] = torch.nan
    assert fit_in_16_bits(toy(data=(x, y), cbs=Encodes()).to_mpt("bf16"), 1).mpt.n_skipped == 1


def test_a_figure_that_a_callback_logs_in_a_module_drops_nothing():
    class Logs(Callback):
        def __init__(self):
            self.figures = nn.Module()
            self.figures.register_buffer("mean", torch.zeros(()))

        def after_pred(self):
            self.figures.mean = self.pred.detach()[:0].mean()

    assert as_in_fastai(lambda: toy(opt_func=SGD, cbs=Logs()), "bf16")[0].mpt.n_skipped == 0


def test_a_hook_may_edit_a_gradient_through_its_data():
    def clip(gradient):
        gradient.data.clamp_(-0.001, 0.001)

    def make():
        learn = toy(opt_func=SGD, lr=0.1)
        learn.model[0].weight.register_hook(clip)
        return learn

    assert as_in_fastai(make, "fp16")[0].mpt.loss_scale > 1


def test_a_hook_that_watches_complex_gradients_leaves_them_whole():
    class Spectrum(nn.Module):
        def forward(self, x):
            spectrum = torch.fft.fft(x.float())
            if spectrum.requires_grad:
                spectrum.register_hook(lambda gradient: None)
            return spectrum.imag

    assert as_in_fastai(lambda: toy(model=lambda: mlp(Spectrum()), opt_func=SGD), "fp16")[0].mpt.loss_scale > 1


def test_inputs_from_compiled_code_do_not_keep_their_graph():
    class Compiled(Encodes):
        def before_fit(self):
            self.encoder = encoder

    encoder = torch.compile(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8)), backend="aot_eager")
    toy(cbs=Compiled()).fit(1)
    assert fit_in_16_bits(toy(cbs=Compiled()).to_mpt("bf16"), 1).mpt.n_skipped == 0


def test_a_learner_can_be_pickled_and_goes_on():
    learn = fit_in_16_bits(toy().to_mpt("fp16"), 1)
    copied = pickle.loads(pickle.dumps(learn))
    assert copied.mpt.plan == learn.mpt.plan
    assert fit_in_16_bits(copied, 1).mpt.n_skipped == 0


@pytest.mark.parametrize("event", ["before_epoch", "before_batch", "after_pred", "after_batch", "after_epoch"])
def test_a_callback_may_go_back_to_fp32(device, event):
    def make(**arguments):
        return toy(device, lambda: mlp(nn.BatchNorm1d(16)), opt_func=SGD, **arguments)

    learn, stock = make(cbs=At(event, Learner.to_fp32, 3 if "epoch" in event else 1)).to_mpt("bf16"), make()
    assert_same(fit_and_check(learn), fit_and_check(stock), 0.01)
    seen = watch_dtypes(learn.model[0])
    learn.fit(1)
    assert seen == {torch.float32} and not hasattr(learn, "mpt")


def fit_and_check(learn):
    learn.fit(3)
    assert_at_rest(learn)
    return learn


def test_a_callback_may_remove_a_meter():
    learn = toy(cbs=At("after_batch", lambda learn: learn.remove_cb(MemoryMeter))).to_mpt("bf16")
    assert not hasattr(fit_in_16_bits(learn, 2), "memory_meter")


class Physics(nn.Module):
    def __init__(self, derivative):
        super().__init__()
        self.network, self.derivative = mlp(nn.ReLU(inplace=True)), derivative

    def forward(self, x):
        return self.network(x) + self.derivative(self.network, x)


DERIVATIVES = {
    "jacrev": lambda f, x: torch.vmap(torch.func.jacrev(f))(x)[..., 0],
    "jacfwd": lambda f, x: torch.vmap(torch.func.jacfwd(f))(x)[..., 0],
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (torch.ones_like(x),))[1],
}


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("derivative", DERIVATIVES)
def test_a_model_may_differentiate_itself(derivative, precision):
    as_in_fastai(lambda: toy(model=lambda: Physics(DERIVATIVES[derivative]), opt_func=SGD), precision)


def test_a_very_wide_batchnorm_counts_a_compared_batch_once():
    def model():
        return nn.Sequential(nn.Linear(8, 2**15 + 8), nn.BatchNorm1d(2**15 + 8), nn.AdaptiveAvgPool1d(1))

    learn, stock = as_in_fastai(lambda: toy(model=model, data=rows(8), opt_func=SGD), "bf16", tolerance=0.01)
    assert_same(learn.model[1].running_var, stock.model[1].running_var, 0.01)
