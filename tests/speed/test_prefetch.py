"The next batch is made on a second stream, and is stock fastai's. The virtual GPU raises if the two streams race"

import random
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from fastai.vision import all as fv
from torch import nn

from support import SyncLog, silent

BATCHES = 6
SEEN, LOGS = [], []  # the model's batches, and the log of the running fit's syncs


class Notes(nn.Module):
    "Keeps each batch that the model gets, and marks the log"

    def forward(self, x):
        x = x["image"][0] if isinstance(x, dict) else x
        SEEN.append(x.clone())
        for log in LOGS:
            log.note("forward")
        return x


def pictures(device, tfms=(), wrap=fv.noop, first=nn.Identity, **arguments):
    fv.set_seed(0)
    items = [(wrap(fv.TensorImage(torch.rand(3, 8, 8))), torch.tensor(index % 2)) for index in range(4 * BATCHES)]
    loaders = [fv.TfmdDL(items, bs=4, num_workers=0, shuffle=shuffle, after_batch=tfms) for shuffle in (True, False)]
    for split, loader in enumerate(loaders):
        loader.dataset = type("Items", (list,), {"split_idx": split})(items)
    model = nn.Sequential(Notes(), first(), fv.ConvLayer(3, 4), nn.Dropout(), fv.PoolFlatten(), nn.Linear(4, 2))
    dls = fv.DataLoaders(*loaders, device=torch.device(device, 0))
    return silent(fv.Learner(dls, model.to(device), fv.CrossEntropyLossFlat(), **arguments))


def normalize():
    return fv.Normalize.from_stats(*fv.imagenet_stats, cuda=False)


def augmented(device, **arguments):
    return pictures(device, [*fv.aug_transforms(), normalize()], **arguments)


def outcome(learn):
    batches = [x.cpu().as_subclass(torch.Tensor) for x in SEEN]
    return SimpleNamespace(learn=learn, batches=batches, draws=(random.random(), np.random.rand(), torch.rand(())))


@pytest.fixture
def fitted(counts):
    "Fits on the virtual GPU, and gives the syncs from each call of the model to the next"

    def fit(make, precision=None, train=lambda learn: learn.fit(1)):
        learn, log = make("cuda"), SyncLog(counts)
        SEEN.clear()
        LOGS.append(log)
        try:
            train(learn.to_mpt(precision, verbose=False) if precision else learn)
        finally:
            LOGS.clear()
        result = outcome(learn)
        result.steps, result.streams = log.between("forward"), 1 + ("side" in log.entries)
        return result

    return fit


def assert_same_batches(ours, stock):
    assert len(ours.batches) == len(stock.batches) > 0 and ours.draws == stock.draws
    assert all(map(torch.equal, ours.batches, stock.batches))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_with_aug_transforms_the_steps_stream_is_waited_for_once_a_step(fitted, precision):
    stock, ours = fitted(augmented), fitted(augmented, precision)
    assert_same_batches(ours, stock)
    for step in ours.steps[2 : BATCHES - 1]:
        assert step.count("sync") == 1 and step.count("side") >= 2
    assert not any("sync" in step for step in ours.steps[BATCHES + 1 : -1])


def test_augmented_predictions_never_wait_for_the_steps_stream(fitted):
    def validate(learn):
        learn.validate(0)

    stock, ours = fitted(augmented, train=validate), fitted(augmented, "fp32", validate)
    assert_same_batches(ours, stock)
    assert all("side" in step and "sync" not in step for step in ours.steps[2:-1])


def remembering():
    "A layer that uses the batch before this one for the last time"
    earlier = [0]

    def forward(x):
        earlier.append(x)
        return x + 0 * earlier.pop(0)

    return fv.Lambda(forward)


@pytest.mark.parametrize("method", ["wait_event", "wait_stream", "record_stream"])
def test_each_rule_between_the_streams_is_needed(fitted, monkeypatch, method):
    def run():
        if method == "record_stream":
            return fitted(partial(pictures, first=remembering), "fp32", fv.Learner.validate)
        return fitted(partial(pictures, tfms=[normalize()], cbs=changes_the_mean("before_batch")), "fp32")

    run()
    monkeypatch.setattr(torch.Tensor if method == "record_stream" else torch.cuda.Stream, method, lambda *args: None)
    with pytest.raises(RuntimeError, match="races|illegal memory"):
        run()


def changes_the_mean(event):
    def change(callback):
        callback.dl.after_batch.fs[-1].mean.mul_(0.9)

    return fv.Callback(**{event: change})


@pytest.mark.parametrize("event, streams", [("before_batch", 2), ("after_loss", 1), ("after_batch", 1)])
def test_a_callback_may_change_a_transforms_tensors(fitted, event, streams):
    def make(device):
        return augmented(device, cbs=changes_the_mean(event))

    stock, ours = fitted(make), fitted(make, "fp32")
    assert_same_batches(ours, stock)
    assert ours.streams == streams


@pytest.mark.parametrize("where", ["function", "subclass", "draw", "encodes", "patch", "added later", "item"])
def test_the_users_code_in_a_loader_may_read_what_the_step_writes(fitted, monkeypatch, where):
    models = []

    def zero():
        return 0 * models[-1][-1].bias.detach().sum() if models else torch.zeros(())

    def shift(x: fv.TensorImage):
        return x + zero()

    class Shifted(fv.Normalize):
        def encodes(self, x: fv.TensorImage):
            return x + zero()

    def make(device):
        models.clear()
        tfms = {
            "function": [shift],
            "subclass": [Shifted()],
            "draw": [fv.Rotate(p=1, draw=lambda x: x.new_ones(len(x)) + zero())],
            "encodes": [normalize()],
            "patch": [fv.RandomErasing()],
        }
        tfms["encodes"][0].encodes = fv.Transform(shift).encodes
        learn = pictures(device, tfms.get(where, []))
        if where == "added later":
            learn.add_cb(
                fv.Callback(before_batch=lambda cb: cb.iter == 2 and cb.dl.after_batch.add(fv.Transform(shift)))
            )
        elif where == "item":
            learn.dls.train.after_item.add(fv.Transform(lambda x: x + zero().long().cpu()))
        models.append(learn.model)
        return learn

    if where == "patch":
        monkeypatch.setattr(fv.RandomErasing, "before_call", lambda self, batch, split_idx: zero(), raising=False)
    assert_same_batches(fitted(make, "fp32"), fitted(make))


def test_a_data_set_on_the_gpu_stays_on_the_steps_stream(fitted):
    def make(device):
        return augmented(device, wrap=lambda image: image.to(device))

    stock, ours = fitted(make), fitted(make, "fp32")
    assert_same_batches(ours, stock)
    assert ours.streams == 1


def test_every_tensor_of_a_nested_batch_is_handed_over(fitted, monkeypatch):
    def make(device):
        return pictures(device, wrap=lambda image: {"image": (image, image + 1)})

    handed_over = []
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: setattr(tensor, "is_handed_over", True))

    def note(callback):
        handed_over.append([hasattr(t, "is_handed_over") for t in (*callback.x["image"], callback.y)])

    assert_same_batches(
        fitted(make, "fp32", lambda learn: learn.fit(1, cbs=fv.Callback(before_batch=note))), fitted(make)
    )
    assert handed_over == 2 * [*[[False] * 3] * 2, *[[True] * 3] * (BATCHES - 2)]


def test_an_error_on_the_second_stream_comes_at_its_batch_and_training_can_go_on(fitted):
    def make(device):
        learn = augmented(device)
        learn.dls.train.shuffle = False
        learn.dls.train.dataset[12:16] = [(fv.TensorImage(torch.rand(2, 8, 8)), torch.tensor(0))] * 4
        return learn

    def train(learn):
        with pytest.raises(RuntimeError, match="size of tensor"):
            learn.fit(1)
        assert len(SEEN) == 3 and torch.cuda.current_stream() == torch.cuda.default_stream()
        learn.validate()

    assert_same_batches(fitted(make, "fp32", train), fitted(make, None, train))


@pytest.mark.parametrize("cbs", [fv.MixUp, partial(fv.GradientAccumulation, 8)])
def test_steps_that_fetch_late_use_it_too(fitted, cbs):
    stock, ours = (fitted(lambda device: augmented(device, cbs=cbs()), precision) for precision in (None, "fp32"))
    assert_same_batches(ours, stock)
    assert ours.streams == 2
