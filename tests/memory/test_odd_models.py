"Saving memory changes no result for unusual operations and outputs either"

import pytest
import torch
import torch.nn.functional as F
from fastai.optimizer import SGD
from torch import nn
from torch.utils.checkpoint import checkpoint

from support import At, assert_same, mlp, rows, toy

pytestmark = pytest.mark.filterwarnings("ignore:to_mpt")


def with_and_without(make, precision, memory="least", tolerance=1e-5):
    learners = []
    for each in (memory, "auto"):
        learners.append(make().to_mpt(precision, memory=each))
        learners[-1].fit(1)
    assert_same(*learners, tolerance)
    assert learners[0].final_record[1] == pytest.approx(learners[1].final_record[1], rel=2e-3)
    return learners[0]


class Conjugates(nn.Module):
    def forward(self, x):
        spectrum = torch.fft.fft(x).conj()
        return spectrum.imag * spectrum.real


@pytest.mark.parametrize("memory", ["least", "8GB"])
@pytest.mark.parametrize("layer", [nn.RReLU(), nn.RReLU(inplace=True), Conjugates()])
def test_gradients_are_those_without_the_saving(layer, memory):
    learn = with_and_without(lambda: toy(model=lambda: mlp(layer, nn.Linear(16, 16)), opt_func=SGD), "fp32", memory)
    assert learn.mpt.n_skipped == 0


class WithExtra(nn.Sequential):
    def forward(self, x):
        output = super().forward(x)
        return output, self.extra(output)


EXTRAS = {
    "a distribution": (lambda y: torch.distributions.Normal(y, 1.0), lambda normal: normal.loc.square().sum()),
    "a number": (lambda y: {"rows": len(y)}, lambda found: found["rows"]),
}


@pytest.mark.parametrize("extra", EXTRAS)
def test_outputs_that_cannot_be_joined_are_not_split(extra):
    def make():
        model = WithExtra(*mlp(*(nn.Sequential(nn.Linear(16, 256), nn.Tanh(), nn.Linear(256, 16)) for _ in range(3))))
        model.extra, read = EXTRAS[extra]
        loss = lambda output, y: F.mse_loss(output[0], y) * (1 + read(output[1]) / 512)  # noqa: E731
        return toy(model=lambda: model, data=rows(1024), bs=512, loss_func=loss, opt_func=SGD)

    def seeded():
        torch.manual_seed(0)
        return make()

    assert not with_and_without(seeded, "fp32", "1.5 MB").mpt.plan.part_size
    with pytest.raises(ValueError, match="outputs are not one for each sample. Drop part_size"):
        make().to_mpt("fp32", part_size=100).fit(1)


class WithMean(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 72, 3, padding=1)

    def forward(self, x):
        features = self.conv(x)
        return features.mean((1, 2, 3)), features.mean()


def test_a_mean_over_the_batch_is_not_taken_from_the_samples_that_are_compared():
    x, y = rows(16, (1, 32, 32))
    data = x + torch.arange(16.0).view(16, 1, 1, 1), y

    def make():
        learn = toy(model=WithMean, data=data, bs=16, loss_func=lambda output, y: output[1], lr=1e-6, opt_func=SGD)
        learn.dls.loaders[1] = learn.dls.train
        return learn

    assert with_and_without(make, "bf16").mpt.plan.error < 0.02


def language_model(loss):
    data = rows()[0], torch.arange(32)
    return toy("cpu", lambda: nn.Sequential(nn.Linear(8, 2048)), data, data, loss_func=loss, opt_func=SGD)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_large_cross_entropy_may_be_checkpointed(precision):
    def loss(logits, targets):
        return checkpoint(F.cross_entropy, logits, targets, use_reentrant=False)

    with_and_without(lambda: language_model(loss), precision)


def test_a_hook_on_a_view_of_the_logits_gets_its_gradient():
    def watch(learn):
        learn.pred = learn.pred.view(-1, 2048)
        learn.pred.register_hook(lambda gradient: sizes.append(float(gradient.norm())))

    sizes = []
    learn = with_and_without(lambda: language_model(F.cross_entropy).add_cb(At("after_pred", watch)), "bf16")
    assert sizes[0] == pytest.approx(sizes[1], rel=1e-3) and learn.mpt.plan.memory.lean_logits
