"Unusual but healthy models and callbacks, which the guard must leave alone"

import pytest
import torch
from fastai.callback.core import Callback
from fastai.optimizer import SGD
from torch import nn
from transformers.modeling_outputs import BaseModelOutput

from fastai_mpt.core.snapshot import Snapshot
from support import At, assert_at_rest, assert_same, fit_in_16_bits, mlp, rows, toy, with_batchnorm

pytestmark = pytest.mark.filterwarnings("ignore:.*batches were skipped", "ignore:Sparse CSR")


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("large", torch.full((2,), torch.finfo(torch.float32).min))
        self.graph, self.cycle, self.mask, self.kept = torch.eye(2).to_sparse_csr(), {}, None, None
        self.cycle["self"] = self.cycle

    def forward(self, x):
        if self.mask is None:
            self.mask = torch.tensor([0, -torch.inf], device=x.device)
        self.kept = BaseModelOutput(x.detach()[:, :2] + self.mask)
        return x


def with_nan():
    x, y = rows()
    x[9, 0] = torch.nan
    return x, y


def test_masks_and_odd_attributes(device, mode):
    learn = fit_in_16_bits(toy(device, lambda: mlp(Odd()), with_nan()).to_mpt(**mode), 2)
    assert [step.skipped for step in learn.mpt.history] == [None, "input", None, None] * 2
    assert learn.mpt.plan.error is not None


@pytest.mark.parametrize("factors", [(1e12, 1), (1, 1e10)])
def test_large_finite_values_train(device, factors):
    data = tuple(tensor * factor for tensor, factor in zip(rows(), factors, strict=True))
    assert fit_in_16_bits(toy(device, with_batchnorm, data).to_mpt("bf16"), 1).mpt.n_skipped == 0


def test_a_vocabulary_is_not_copied():
    model = mlp()
    model.words = [str(index) for index in range(1000)]
    assert [step.func.__name__ for step in Snapshot([model]).capture().undo] == ["__delitem__"]


class Balanced(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("average", torch.ones(()))

    def forward(self, prediction, target):
        loss = (prediction - target).square().mean()
        self.average.lerp_(loss.detach(), 0.1)
        return loss / self.average.clone()


def test_the_state_of_the_loss_is_rolled_back(device, mode):
    assert fit_in_16_bits(toy(device, data=with_nan(), loss_func=Balanced()).to_mpt(**mode), 2).mpt.n_skipped == 2


def test_a_callbacks_own_backward_pass_on_a_bad_batch(device, mode):
    extra = At("before_backward", lambda learn: learn.loss_func(learn.model(learn.x + 0.1), learn.y).backward(), None)
    learn = fit_in_16_bits(toy(device, data=with_nan(), cbs=extra).to_mpt(**mode), 2)
    assert learn.mpt.n_skipped == 2
    assert_at_rest(learn)


class Auxiliary(Callback):
    def __init__(self, device):
        self.head = nn.Linear(1, 1).to(device)

    def after_loss(self):
        self.learn.loss_grad = self.loss_grad + self.head(self.pred).square().mean()


def grow(learn):
    torch.manual_seed(0)
    learn.model[2] = nn.Linear(16, 1).to(learn.dls.device)
    learn.create_opt()


def test_every_gradient_is_unscaled(device):
    def run(convert):
        learn = convert(toy(device, opt_func=SGD))
        learn.add_cbs([Auxiliary(device), At("before_batch", grow, 2)]).fit(1)
        return learn.auxiliary.head.weight.grad, learn.model[2].weight

    assert_same(run(lambda learn: learn.to_mpt("fp16", init_scale=256)), run(lambda learn: learn), 0.01)


def test_targets_that_a_callback_supplies_late(device, mode):
    learn = toy(device, data=rows()[:1], valid=rows()[:1]).to_mpt(**mode)
    fit_in_16_bits(learn, 1, cbs=At("after_pred", lambda learn: setattr(learn, "yb", (learn.x[:, :1],)), None))
    assert len(learn.recorder.losses) == 4
