"A graph that holds the loss and the check gives what Python gives"

import sys
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from fastai.vision import all as fv
from torch import nn

from fastai_mpt.core.device import GRAPH_POOLS
from fastai_mpt.shadow.watch import Watch
from fastai_mpt.speed.graph_loss import RecordingWithLoss
from fastai_mpt.step.backward import BackwardPass
from support import assert_same, mlp, replays, rows, toy

BATCHES = 24


def model():
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(0.2), nn.Linear(16, 4))


def labelled(count=8 * BATCHES):
    return rows(count)[0], torch.arange(count) % 4


def classifier(gpu, data=None, make=model, loss=fv.CrossEntropyLossFlat, **arguments):
    return toy(gpu, make, data or labelled(), labelled(16), loss_func=loss(), **arguments)


@pytest.fixture
def both(monkeypatch):
    "Train with and without graphs, compare, and give the Learner with the batches whose loss a graph computed"
    batches, stock = [], BackwardPass._replay
    monkeypatch.setattr(BackwardPass, "_replay", lambda self, *a: (batches.append(self.learn.iter), stock(self, *a)))

    def train(make, precision="fp16", epochs=1, **arguments):
        learners = []
        for kernels in (["cuda_graph"], []):
            learners.append(make().to_mpt(precision, kernels=kernels, **arguments))
            learners[-1].fit(epochs)
        assert_same(*learners, 1e-6)
        assert_same(*(torch.stack(list(learn.recorder.losses)) for learn in learners), 1e-6)
        assert learners[0].mpt.history == learners[1].mpt.history
        return learners[0], batches

    return train


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize(
    "loss",
    [
        fv.CrossEntropyLossFlat,
        fv.LabelSmoothingCrossEntropyFlat,
        fv.FocalLossFlat,
        partial(nn.CrossEntropyLoss, torch.tensor([1.0, 2, 3, 4])),
        lambda: F.cross_entropy,
    ],
)
def test_a_stock_loss_is_recorded(gpu, both, loss, precision):
    assert len(both(lambda: classifier(gpu, loss=loss), precision, epochs=2)[1]) >= 2 * BATCHES - 3


@pytest.mark.skipif("virtual_gpu" not in sys.modules, reason="only the virtual GPU counts launches")
def test_a_steady_step_starts_few_kernels(gpu):
    counts, marks = sys.modules["virtual_gpu"].counts, []
    on_gpu = [tensor.to(gpu) for tensor in labelled(8)]  # so that no upload is counted
    learn = classifier(gpu).to_mpt("fp16", kernels=["cuda_graph"])
    learn.dls.train = fv.DataLoader([tuple(on_gpu)] * BATCHES, bs=None, device=gpu)
    learn.fit(1, cbs=fv.ParamScheduler({"lr": lambda position: marks.append(counts.launches) or 1e-3}))
    assert marks[-1] - marks[-2] <= 20


@pytest.mark.parametrize("batch, replayed", [(10, 10), (None, 8)])
def test_a_setting_of_the_loss_changes_and_the_model_keeps_a_graph(gpu, both, batch, replayed):
    def smooth_more(learn):
        learn.loss_func.func.eps += 0.02

    def make():
        return classifier(gpu, loss=fv.LabelSmoothingCrossEntropyFlat, cbs=fv.Callback(after_batch=callback))

    def callback(cb):
        if cb.training and batch in (None, cb.iter):
            smooth_more(cb.learn)

    assert replays(both(make)[0]).replayed >= replayed


def test_a_loss_that_is_patched_to_read_a_global_stays_in_python(gpu, both, monkeypatch):
    weight = [1.0]
    monkeypatch.setattr(nn.CrossEntropyLoss, "forward", lambda self, x, y: weight[0] * F.cross_entropy(x, y))
    change = partial(fv.Callback, before_batch=lambda cb: weight.__setitem__(0, 1 + cb.iter / 10))
    learn, batches = both(lambda: classifier(gpu, cbs=change()))
    assert not batches and replays(learn).replayed >= BATCHES - 4


class Doubled(nn.Sequential):
    def __call__(self, x):
        return super().__call__(x) * 2


class DoubledInPlace(nn.Sequential):
    def __call__(self, x):
        return super().__call__(x).mul_(2)


def hooked():
    layers = model()
    layers.register_forward_hook(lambda _, x, output: output.data.mul_(len(layers)).new_zeros(()) + output)
    return layers


@pytest.mark.parametrize("make", [lambda: Doubled(*model()), lambda: DoubledInPlace(*model()), hooked])
def test_predictions_that_change_after_the_forward_pass_get_a_loss_of_their_own(gpu, both, make):
    learn, batches = both(lambda: classifier(gpu, make=make))
    assert not batches and replays(learn).replayed >= BATCHES - 4


def test_mixup_keeps_its_loss_in_python(gpu, both):
    learn, batches = both(lambda: classifier(gpu, cbs=fv.MixUp()))
    assert not batches and replays(learn).replayed >= BATCHES - 4


def test_a_loss_that_syncs_stays_in_python(gpu, both, monkeypatch):
    monkeypatch.setattr(nn.MSELoss, "forward", lambda self, x, y: F.mse_loss(x, y) / max(1.0, y.max().item()))
    learn, batches = both(lambda: toy(gpu, mlp, rows(8 * BATCHES)))
    assert not batches and replays(learn).replayed >= BATCHES - 4


@pytest.mark.parametrize("interval", [1, 6])
def test_the_check_follows_the_loss_scale(gpu, both, interval):
    learn, batches = both(lambda: classifier(gpu), init_scale=1, growth_interval=interval)
    assert len(batches) >= BATCHES // 2 and learn.mpt.loss_scale >= 16


def test_a_recorded_check_drops_a_bad_batch(gpu, both):
    x, y = labelled()
    x[8 * 15] = torch.nan
    with pytest.warns(UserWarning, match="1 of 24 batches were skipped"):
        learn, batches = both(lambda: classifier(gpu, (x, y)))
    assert 15 in batches and learn.mpt.history[15].skipped == "input"


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_recorded_check_notices_larger_inputs(gpu, both, precision):
    x, y = labelled()
    x[8 * 15 : 8 * 16] *= 100
    learn, batches = both(lambda: classifier(gpu, (x, y)), precision)
    (largest,) = (figures[1] for (training, _), figures in learn.mpt.plans.schedule.seen.items() if training)
    assert 15 in batches and largest == pytest.approx(float(x.abs().max()))


def test_kept_losses_and_predictions_stay_as_they_were_and_hold_no_batch(gpu, both):
    kept, inputs = [], []

    def keep(cb):
        if cb.training:
            kept.append((cb.loss, cb.pred))
            inputs.append(weakref.ref(cb.x.untyped_storage()))

    assert len(both(lambda: classifier(gpu, cbs=fv.Callback(after_batch=keep)))[1]) >= BATCHES - 2
    torch.testing.assert_close(kept[:BATCHES], kept[BATCHES:])
    assert sum(storage() is not None for storage in inputs) <= 2


def test_no_recording_outlives_the_fit(gpu, monkeypatch):
    made, stock = [], RecordingWithLoss.check
    monkeypatch.setattr(
        RecordingWithLoss, "check", lambda self, *a: (made.append(weakref.ref(self)), stock(self, *a))[1]
    )
    learn = classifier(gpu).to_mpt("fp16", kernels=["cuda_graph"])
    learn.fit(1)
    assert made and not any(recording() for recording in made)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.side = nn.Linear(8, 4), nn.Linear(8, 4)

    def forward(self, x):
        return self.main(x), self.side(x)


class OfTwoHeads(fv.CrossEntropyLossFlat):
    def __call__(self, pred, target):
        return super().__call__(pred[0], target) + super().__call__(pred[1], target)


@pytest.mark.parametrize("is_patched", [False, True])
def test_a_loss_of_several_outputs_stays_in_python(gpu, both, monkeypatch, is_patched):
    if is_patched:
        monkeypatch.setattr(nn.CrossEntropyLoss, "forward", lambda self, x, y: F.cross_entropy(x[0] + x[1], y))
    learn, batches = both(
        lambda: classifier(gpu, make=TwoHeads, loss=nn.CrossEntropyLoss if is_patched else OfTwoHeads)
    )
    assert not batches and replays(learn).replayed >= BATCHES - 4
    assert bool(learn.mpt.route.needs_autograd) != is_patched


@pytest.mark.parametrize("factor", [10, 1 / 255])
def test_the_range_is_that_of_the_batch_whatever_the_model_makes_of_it(gpu, both, monkeypatch, factor):
    class Scaling(nn.Sequential):
        def __call__(self, x):
            return super().__call__(input=x * factor)

    x, y = labelled()
    x[8 * 15 : 8 * 16] *= 100
    compared, stock = [], Watch.run
    monkeypatch.setattr(
        Watch, "run", lambda self, call: (compared.append(self.computation.learn.iter), stock(self, call))[1]
    )
    both(lambda: classifier(gpu, (x, y), lambda: Scaling(*model())), "bf16")
    assert set(compared) - {1} == {0, 15}


def test_later_epochs_record_no_further_graphs(gpu):
    counts = []
    count = fv.Callback(after_epoch=lambda cb: counts.append(len(GRAPH_POOLS)))
    classifier(gpu, cbs=count).to_mpt("fp16", kernels=["cuda_graph"], init_scale=8).fit(4)
    assert counts == counts[:1] * 4 and counts[0] >= 3
