from collections import namedtuple

import pytest
import torch
from fastai.callback.training import GradientClip
from fastai.optimizer import SGD
from torch import nn
from torch.utils.checkpoint import checkpoint

from fastai_mpt.options import DTYPES
from fastai_mpt.plan import Plan
from support import (
    At,
    assert_at_rest,
    assert_same,
    fit_in_16_bits,
    flat_weights,
    following,
    mlp,
    rows,
    snapshot,
    toy,
    unnoticed,
    watch_dtypes,
)


def test_training_follows_fp32_closely_but_not_exactly(device, mode):
    exact, low = toy(device), toy(device).to_mpt(**mode)
    exact.fit(5)
    fit_in_16_bits(low, 5)
    assert 0 < (flat_weights(low) - flat_weights(exact)).abs().max() < 0.02
    assert_at_rest(low)


def test_layers_hold_16_bit_weights_only_with_masters(device, mode):
    learn, held = toy(device).to_mpt(**mode), set()
    learn.model[0].register_forward_hook(lambda layer, *_: held.add(layer.weight.dtype))
    learn.fit(1)
    assert held == {DTYPES[mode["precision"]] if mode["master_weights"] else torch.float32}
    assert {tensor.dtype for name, tensor in snapshot(learn).items() if "avg" in name} == {torch.float32}


def test_not_one_bit_changes_without_a_step(device, mode):
    learn = toy(device, wd=0).to_mpt(**mode)
    before = flat_weights(learn)
    learn.get_preds()
    fit_in_16_bits(learn, 1, lr=0)
    assert torch.equal(torch.load(learn.save("m", with_opt=False))["0.weight"].cpu().flatten(), before[:128])
    assert torch.equal(flat_weights(learn), before)


def test_updates_too_small_for_16_bits_add_up(device, mode):
    learn = toy(device, opt_func=SGD).to_mpt(**mode)
    before = learn.model[0].weight.detach().clone()
    fit_in_16_bits(learn, 1, lr=1e-5)
    assert (learn.model[0].weight != before).float().mean() > 0.9


def test_clipping_sees_true_gradients(device, mode):
    learn = toy(device, data=rows(8), opt_func=SGD, cbs=GradientClip(0.1)).to_mpt(**mode)
    before = flat_weights(learn)
    fit_in_16_bits(learn, 1, lr=1)
    assert (flat_weights(learn) - before).norm() == pytest.approx(0.1, rel=1e-3)


def test_a_layer_that_is_unfrozen_during_the_fit_trains(device, mode):
    def run(learn):
        learn.create_opt()
        learn.model[0].requires_grad_(False)
        learn.fit(2, cbs=At("before_batch", lambda learn: learn.model[0].requires_grad_(True), 2))
        return flat_weights(learn)

    assert_same(run(toy(device).to_mpt(**mode)), run(toy(device)), 0.01)


@pytest.mark.parametrize("narrow", [nn.Module.half, nn.Module.bfloat16])
def test_a_model_that_was_made_16_bit_trains_as_an_fp32_one(device, mode, narrow):
    narrowed = toy(device, lambda: narrow(mlp(nn.LayerNorm(16)))).to_mpt(**mode)
    upcast_output = toy(device, lambda: narrow(mlp(nn.LayerNorm(16))).float()).to_mpt(**mode)
    assert_same(fit_in_16_bits(narrowed, 1, 1e-4), fit_in_16_bits(upcast_output, 1, 1e-4))
    assert (narrowed.model[1].weight != 1).all()


def test_keep_fp32(device, mode):
    learn = toy(device, lambda: mlp(nn.Linear(16, 16))).to_mpt(**mode, keep_fp32="1")
    kept = watch_dtypes(learn.model[1])
    fit_in_16_bits(learn, 1)
    assert kept == {torch.float32}


Output = namedtuple("Output", "value note hidden")


class Structured(nn.Sequential):
    def forward(self, x):
        return Output(super().forward(x), None, self[0](x))


def test_structured_outputs_are_upcast_and_keep_their_type(device, mode):
    def loss(output, target):
        assert isinstance(output, Output) and output.note is None and output.hidden.dtype == torch.float32
        return (output.value - target).square().mean()

    fit_in_16_bits(toy(device, lambda: Structured(*mlp()), loss_func=loss).to_mpt(**mode), 1)


def test_bce_loss_trains(device, mode):
    def binary(n):
        return rows(n)[0], (rows(n)[1] > 0).float()

    learn = toy(device, lambda: mlp().append(nn.Sigmoid()), binary(32), binary(16), loss_func=nn.BCELoss())
    losses = fit_in_16_bits(learn.to_mpt(**mode), 8).recorder.losses
    assert losses[-1] < 0.9 * losses[0]


def test_a_network_in_the_loss_computes_in_16_bits_and_returns_fp32(device, mode):
    critic = nn.Sequential(nn.Linear(1, 4), nn.Tanh()).to(device)
    inside, outside = watch_dtypes(critic[1]), watch_dtypes(critic)
    toy(device, loss_func=lambda p, t: (critic(p) - critic(t)).square().mean()).to_mpt(**mode).fit(1)
    assert (inside, outside) == ({DTYPES[mode["precision"]]}, {torch.float32})


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.first, self.block, self.reentrant = nn.Linear(8, 8), mlp(nn.Linear(16, 16)), reentrant

    def middle(self, x):
        return self.block(x.to(self.block[0].weight.dtype) * self.block[0].bias[:8])

    def forward(self, x):
        x = self.first(x)
        return self.middle(x) if self.reentrant is None else checkpoint(self.middle, x, use_reentrant=self.reentrant)


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("reentrant", [True, False])
def test_gradient_checkpointing_changes_nothing(device, mode, reentrant):
    learners = [toy(device, lambda r=r: Checkpointed(r)).to_mpt(**mode, keep_fp32="block.1") for r in (reentrant, None)]
    assert_same(*(fit_in_16_bits(learn, 2, layer="first") for learn in learners))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head, self.hidden = nn.Linear(24, 16), nn.Linear(16, 1), [torch.zeros(8, 16)]

    def forward(self, x):
        hidden = self.cell(torch.cat([x, self.hidden[0].to(x.device)], 1)).tanh()
        self.hidden[0] = hidden.detach()
        return self.head(hidden)


def test_recurrent_state_is_fp32_at_rest(device, mode):
    learn = fit_in_16_bits(toy(device, Recurrent).to_mpt(**mode), 1, layer="cell")
    assert learn.model.hidden[0].dtype == torch.float32


@pytest.mark.filterwarnings("ignore:.*skipped")
def test_a_nan_does_not_stay_in_recurrent_state(device, mode):
    x, y = rows()
    x[8, 0] = torch.nan
    learn = fit_in_16_bits(toy(device, Recurrent, (x, y)).to_mpt(**mode), 1, layer="cell")
    assert learn.mpt.n_skipped == 1 and learn.model.hidden[0].isfinite().all()


def test_an_overflow_in_validation_is_computed_again_in_fp32(device):
    valid = rows(16)
    valid[0][9] *= 1e6
    exact, low = toy(device, valid=valid), toy(device, valid=valid).to_mpt("fp16")
    seen = watch_dtypes(low.model[0], unnoticed)
    assert_same(low.get_preds()[0], exact.get_preds()[0], 0.01)
    assert seen == {torch.float16, torch.float32}


@pytest.mark.parametrize("masters", [False, True])
def test_under_cuda_autocast_rules(gpu, masters):
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8), nn.Linear(8, 8), nn.Sigmoid()).to(gpu)
    seen, x = [watch_dtypes(layer) for layer in model], torch.ones(4, 8, device=gpu)
    with following(Plan("fp16", master_weights=masters).keeping({"2": ""}), model, x.device):
        assert nn.BCELoss()(model(x), x).dtype == torch.float32
    assert seen == [{torch.float16}, {torch.float32}, {torch.float32}, {torch.float16}, {torch.float16}]
    with torch.autocast("cuda"), pytest.raises(RuntimeError, match="unsafe to autocast"):
        nn.BCELoss()(model(x), x)


def test_large_16_bit_state_is_not_taken_for_an_overflow(device):
    class Keeps(nn.Module):
        last = None

        def forward(self, x):
            self.last = x.detach() * 500
            return x

    assert fit_in_16_bits(toy(device, lambda: mlp(Keeps())).to_mpt("fp16", init_scale=64), 2).mpt.n_skipped == 0


@pytest.mark.parametrize("limit", [0.25, 0.7])  # binding from the first batch, and only later
def test_a_constraint_in_forward_reaches_the_masters(device, limit):
    class MaxNorm(nn.Sequential):
        def forward(self, x):
            self[1].weight.data = torch.renorm(self[1].weight.data, 2, 0, limit)
            return super().forward(x)

    learn = toy(device, lambda: MaxNorm(*mlp(nn.Linear(16, 16)))).to_mpt("bf16", master_weights=True)
    assert fit_in_16_bits(learn, 5, 0.1).model[1].weight.norm(dim=1).max() < limit + 1e-3
