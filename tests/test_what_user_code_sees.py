"Losses, metrics, hooks and callbacks get what they get in fp32"

import warnings

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from fastai.callback.core import Callback
from fastai.callback.hook import hook_output
from fastai.layers import Lambda, SigmoidRange
from fastai.learner import Learner, load_learner
from fastai.tabular.data import TabularDataLoaders
from torch import nn

from support import NATIVE, At, assert_same, fit_in_16_bits, images, mlp, on, overflowing, rows, silent, toy


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("train_metrics", [False, True])
def test_a_fit_without_validation_metrics(device, precision, train_metrics):
    def record(learn):
        learn.recorder.valid_metrics, learn.recorder.train_metrics = False, train_metrics
        learn.fit(1)
        return [float(value) for value in learn.final_record]

    assert record(toy(device).to_mpt(precision)) == pytest.approx(record(toy(device)), rel=0.01)


@pytest.mark.parametrize(
    "last", [nn.Sigmoid(), nn.Softmax(1), nn.Tanh(), SigmoidRange(0, 1), Lambda(lambda x: (x / 2).sigmoid())]
)
def test_what_follows_the_last_weights_does_not_saturate_in_bf16(device, last):
    def confident():
        model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2), last)
        model[2].bias.data = torch.tensor([14.0 if isinstance(last, Lambda) else 7.0, -1.0]) / (
            1 + isinstance(last, nn.Tanh)
        )
        return model

    x, _ = rows()
    data = x, (x[:, 0] > 0).long()
    learn, stock = (toy(device, confident, data, data, loss_func=nn.CrossEntropyLoss()) for _ in range(2))
    got, wanted = (1 - each.get_preds(act=lambda p: p)[0][:, 0] for each in (learn.to_mpt("bf16"), stock))
    assert learn.mpt.plan.error > 0 and not learn.mpt.plan.keep_fp32
    torch.testing.assert_close(got, wanted, rtol=0.1, atol=0)


class Keeping(nn.Module):
    "Keeps an activation of some hundreds, in the place that `store` chooses"

    def __init__(self, store):
        super().__init__()
        self.stem, self.head, self.store = nn.Linear(8, 16), nn.Linear(16, 1), store

    def forward(self, x):
        code = self.stem(400 * x)
        self.kept = self.store(code)
        return self.head(code.tanh())


@pytest.mark.parametrize("store, index", [(lambda t: t, ...), (lambda t: [t], 0), (lambda t: {"code": t}, "code")])
def test_the_square_of_a_kept_fp16_activation_is_finite(device, store, index):
    def figures(convert):
        def energy(pred, y):
            return (learn.model.kept[index] * learn.model.kept[index]).mean()

        learn = convert(toy(device, lambda: Keeping(store), metrics=energy, lr=0))
        learn.loss_func = lambda pred, y: F.mse_loss(pred, y) + 1e-5 * energy(pred, y)
        learn.fit(1)
        return learn, [float(value) for value in learn.final_record]

    (learn, got), (_, wanted) = figures(lambda learn: learn.to_mpt("fp16")), figures(lambda learn: learn)
    assert got == pytest.approx(wanted, rel=0.02) and got != wanted and "stem" not in learn.mpt.plan.keep_fp32


class Mapped(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head, self.keeps = nn.Conv2d(3, 8, 3), nn.Linear(8, 1), False

    def forward(self, x):
        features = self.conv(x)
        self.features = features if self.keeps else None
        return self.head(features.mean((2, 3)))


def later_keeping(device, action):
    "A Learner in channels-last whose model begins to keep an activation in its third batch"
    cbs = [At("before_batch", lambda learn: setattr(learn.model, "keeps", True), 2), At("after_pred", action, 3)]
    return toy(device, Mapped, images(), cbs=cbs)


@pytest.mark.parametrize("flat", [lambda t: t.view(8, -1), lambda t: t.flatten(1), lambda t: t.reshape(8, -1)])
def test_a_write_through_a_view_of_a_kept_activation_takes_effect(device, flat):
    left = []

    def mask(learn):
        flat(learn.model.features)[:, :16] = 0
        left.append(learn.model.features.abs().amax((0, 2, 3)).tolist())

    learn = later_keeping(device, mask).to_mpt("fp16")
    learn.fit(1)
    assert learn.mpt.plan.channels_last or device == "mps"
    assert left[0][0] == 0 < min(left[0][1:])


def test_a_kept_activation_has_its_gradient(device):
    def gradients(convert):
        found = []

        def grad_cam(learn):
            found.extend(torch.autograd.grad(learn.pred.sum(), learn.model.features, retain_graph=True))

        convert(later_keeping(device, grad_cam)).fit(1)
        return found[0].float()

    assert_same(gradients(lambda learn: learn.to_mpt("bf16")), gradients(lambda learn: learn), 1e-3)


@pytest.mark.parametrize("mistake", [lambda t: t @ t.double().T, lambda t: t.T.view(-1), lambda t: t.long() @ t.T])
def test_a_callbacks_own_mistake_is_raised(mistake):
    learn = toy(cbs=At("after_pred", lambda learn: mistake(torch.ones(2, 3)))).to_mpt("bf16")
    with pytest.raises(RuntimeError):
        learn.fit(1)


def test_under_auto_a_hook_gets_fp32_in_predictions_and_training_keeps_16_bits():
    learn = on(NATIVE, toy(valid=rows(8 * 30)))
    learn.fit(1)
    with hook_output(learn.model[0]) as hook:
        learn.get_preds()
    assert hook.stored.numpy().dtype == "float32"
    types = []
    with hook_output(learn.model[0]) as hook:
        learn.fit(1, cbs=At("after_pred", lambda learn: types.append(hook.stored.dtype), 3))
    assert types == [torch.bfloat16]


@pytest.mark.parametrize("trouble", ["layer", "first batch", "later batch"])
def test_a_hook_gets_one_row_for_each_item_whatever_overflows(device, trouble):
    x, y = rows()
    if trouble != "layer":
        x[0 if trouble == "first batch" else 20] *= 1e6
    learn, seen = toy(device, overflowing if trouble == "layer" else mlp, valid=(x, y)).to_mpt("fp16"), []
    learn.model[0].register_forward_hook(lambda layer, inputs, output: seen.append(output))
    with warnings.catch_warnings(record=True):
        predictions = learn.get_preds()[0]
    assert sum(map(len, seen)) == len(predictions) == 32 and predictions.isfinite().all()
    assert seen[0].dtype == torch.float16


@pytest.mark.parametrize("size", [1e-2, 1e-4])
def test_outputs_that_hardly_vary_yet_raise_no_alarm(size):
    def untrained():
        model = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 16), nn.Linear(16, 4))
        model[0].weight.data *= size
        return model

    x, _ = rows()
    data = x, (x[:, 0] > 0).long()
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        warnings.filterwarnings("ignore", ".*is emulated")
        learn = toy("cpu", untrained, data, data, loss_func=nn.CrossEntropyLoss(), lr=1e-5).to_mpt("bf16")
        assert not fit_in_16_bits(learn, 1).mpt.plan.keep_fp32


@pytest.mark.parametrize("call", [lambda model, x: model[1:](model[0](x)), lambda model, x: nn.Sequential(*model)(x)])
def test_the_plan_says_fp32_if_a_learner_only_calls_parts_of_its_model(call):
    class InParts(Learner):
        def _do_one_batch(self):
            self.pred = call(self.model, *self.xb)
            self.loss = self.loss_grad = self.loss_func(self.pred, *self.yb)
            if self.training:
                self._do_grad_opt()

    learn = silent(InParts(toy().dls, mlp(), nn.MSELoss())).to_mpt("bf16")
    with pytest.warns(UserWarning, match="calls parts of the model"):
        learn.fit(1)
    assert learn.mpt.precision == "fp32"


class Padded(nn.Module):
    def __init__(self, layers, by_name):
        super().__init__()
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), layers)
        self.head, self.by_name = nn.Linear(8, 1), by_name

    def forward(self, x):
        padding = torch.arange(x.shape[1], device=x.device) > 2 + torch.arange(len(x), device=x.device)[:, None] % 3
        encoded = self.encoder(src=x, src_key_padding_mask=padding) if self.by_name else self.encoder(x, None, padding)
        return self.head(encoded.mean(1))


@pytest.mark.parametrize("precision, tolerance", [("fp32", 1e-5), ("bf16", 2e-2)])
@pytest.mark.parametrize("layers, by_name", [(1, False), (2, True)])
def test_a_padded_transformer_encoder_predicts_as_in_fastai(precision, tolerance, layers, by_name):
    data = rows(24, (6, 8))
    learn, stock = (toy("cpu", lambda: Padded(layers, by_name), data, data) for _ in range(2))
    assert_same(learn.to_mpt(precision).get_preds()[0], stock.get_preds()[0], tolerance)


def with_frozen_half(dtype):
    model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 16), nn.Linear(16, 1)).to(dtype)
    for layer in model[1:3]:
        layer.requires_grad_(False)
    return model


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("event", ["before_fit", "after_batch", "after_epoch"])
def test_any_part_of_a_model_that_came_in_16_bits_can_be_called_at_any_time(device, dtype, event):
    made, x = [], torch.ones(2, 8, device=device)
    sample = Callback(**{event: lambda cb: made.append(cb.model[2:](cb.model[:2](x)).dtype)})
    learn = toy(device, lambda: with_frozen_half(dtype), cbs=sample).to_mpt("fp16")
    learn.fit(1)
    assert set(made) == {torch.float32} and learn.model[2].weight.dtype == dtype
    learn.dls = TabularDataLoaders.from_df(pd.DataFrame({"x": range(9)}), bs=2)  # one that can be exported
    learn.remove_cb(sample).export()
    exported = load_learner("export.pkl").model
    assert not any("forward" in vars(layer) for layer in exported)
    assert_same(exported(x.cpu()), learn.model(x).cpu(), 3e-2)
