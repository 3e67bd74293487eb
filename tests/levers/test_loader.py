"The loader's shortcuts give exactly the batches of stock fastai"

import gc
import multiprocessing
import os
import random
import threading
import time
import weakref

import numpy as np
import pytest
import torch
from fastai.vision import all as fv
from PIL import Image, UnidentifiedImageError
from torch import nn

from fastai_mpt.levers.loader import loader as loader_module
from fastai_mpt.levers.loader.prefetch import COPIERS
from support import At, raising, silent

COUNT = 24


@pytest.fixture
def files(tmp_path, monkeypatch):
    "Pictures and their masks. Any wait counts, so that the outcome does not hang on the machine's speed"
    monkeypatch.setattr(loader_module, "WORTH", 0)
    rng = np.random.default_rng(0)
    for index in range(COUNT):
        pixels = rng.integers(0, 256, (30 + index, 45, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"{index}.jpg")
        Image.fromarray(pixels[..., 0] // 128).save(tmp_path / f"{index}.png")
    return [tmp_path / f"{index}.jpg" for index in range(COUNT)]


@pytest.fixture
def opened(tmp_path, monkeypatch):
    "The number of files that any process has opened since the last call"
    log, real = tmp_path / "opened", Image.open

    def noting(*args):
        with log.open("a") as file:
            file.write(".")
        return real(*args)

    def count():
        number = len(log.read_text())
        log.write_text("")
        return number

    log.touch()
    monkeypatch.setattr(Image, "open", noting)
    return count


def scribble(image: fv.PILImage):
    image.putpixel((random.randrange(9), 3), (int(np.random.randint(256)), 0, 0))
    return image


TASKS = {
    "classes": (fv.CategoryBlock, lambda path: int(path.stem) % 2, lambda: [fv.Resize(16)]),
    "squished": (fv.RegressionBlock, lambda path: random.random(), lambda: [fv.Resize(16, "squish")]),
    "masks": (fv.MaskBlock(["a", "b"]), lambda path: path.with_suffix(".png"), lambda: [fv.RandomResizedCrop(16)]),
    "points": (fv.PointBlock, lambda path: [5.0, int(path.stem)], lambda: [fv.Resize(16, "pad")]),
    "boxes": (fv.BBoxBlock, lambda path: [[1.0, 2, 20, 25]], lambda: [fv.Resize(16), fv.FlipItem()]),
    "own transform": (fv.CategoryBlock, lambda path: 0, lambda: [scribble, fv.Resize(16)]),
}


def make(files, task="classes", workers=0):
    fv.set_seed(0)
    target, get_y, item_tfms = TASKS[task]
    block = fv.DataBlock(
        (fv.ImageBlock, target),
        get_y=get_y,
        splitter=fv.IndexSplitter(range(8)),
        item_tfms=item_tfms(),
        batch_tfms=fv.Flip(),
    )
    block.dls_kwargs = {}
    dls = block.dataloaders(files, bs=4, num_workers=workers, device="cpu")
    learn = silent(fv.Learner(dls, nn.Conv2d(3, 1, 3), lambda output, target: output.mean()))
    learn.batches = []
    return learn.add_cb(fv.Callback(before_batch=lambda cb: cb.learn.batches.append((*cb.xb, *cb.yb))))


def assert_same_batches(ours, stock):
    assert len(ours.batches) == len(stock.batches) > 0
    for a, b in zip(sum(ours.batches, ()), sum(stock.batches, ()), strict=True):
        assert (type(a), a.dtype, a.stride(), vars(a)) == (type(b), b.dtype, b.stride(), vars(b)) and torch.equal(a, b)


def cache(learn):
    return learn.mpt.planner.levers["loader"].cache


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("task", TASKS)
def test_the_same_batches_with_each_file_decoded_once_across_two_fits(files, opened, task, workers):
    def run(convert):
        learn = convert(make(files, task, workers))
        learn.fit(1)
        opened()
        learn.fit(2)
        return learn, opened(), (random.random(), np.random.rand(), float(torch.rand(())))

    (ours, reopened, draws), (stock, _, expected) = run(lambda learn: learn.to_mpt()), run(lambda learn: learn)
    assert_same_batches(ours, stock)
    assert draws == expected and (reopened == 0 or task == "squished")  # there the labels change, so items do
    assert "kept in host memory" in ours.mpt.plan.reasons["loader"]
    assert vars(ours.dls.valid).keys() == vars(stock.dls.valid).keys()


def test_validation_keeps_whole_items_unless_a_transform_is_the_users(files, monkeypatch):
    sizes, real = [], Image.Image.resize
    monkeypatch.setattr(Image.Image, "resize", lambda *args: sizes.append(1) or real(*args))
    for task, resized in (("classes", COUNT - 8), ("own transform", COUNT)):
        (learn := make(files, task).to_mpt()).fit(1)
        sizes.clear()
        learn.fit(1)
        assert len(sizes) == resized


@pytest.mark.parametrize("workers", [0, 2])
def test_a_changed_file_is_read_again_and_a_broken_one_fails_at_the_same_batch(files, workers):
    def run(convert):
        for index in (0, 20):
            Image.new("RGB", (45, 30), "red").save(files[index])
        learn = convert(make(files, workers=workers))
        learn.fit(1)
        for index in (0, 20):
            Image.new("RGB", (45, 30), "blue").save(files[index])
        learn.fit(1)
        files[20].write_text("not a picture")
        with pytest.raises(UnidentifiedImageError):
            learn.fit(1)
        return learn

    assert_same_batches(run(lambda learn: learn.to_mpt()), run(lambda learn: learn))


def test_a_transform_that_is_changed_during_an_epoch_takes_effect(files):
    def run(convert):
        learn = convert(make(files, "squished"))
        learn.dls.train.dataset.tls[1].tfms.fs[0] = fv.Transform(lambda path: 0.0)
        learn.fit(
            2, cbs=At("after_batch", lambda learn: setattr(learn.dls.train.after_item.fs[0], "size", (12, 12)), 5)
        )
        return learn

    assert_same_batches(run(lambda learn: learn.to_mpt()), run(lambda learn: learn))


def test_the_ceiling_holds_and_the_part_that_fits_is_used(files, opened):
    learn = make(files).to_mpt(loader="45 kb")
    learn.fit(1)
    opened()
    learn.fit(1)
    assert 35e3 < cache(learn).nbytes <= 45e3 and 8 < opened() < COUNT - 5
    report = learn.mpt_report()
    assert "did not fit" in report.notes["loader"] and "loader=45000" in learn.mpt.plan.pin(learn.mpt.options)


@pytest.mark.parametrize("arguments", [{"loader": False}, {"memory": "least"}, {}])
def test_nothing_is_held_when_it_is_off_or_steps_do_not_wait(files, opened, monkeypatch, arguments):
    monkeypatch.setattr(loader_module, "WORTH", 0 if arguments else 0.5)
    learn = make(files).to_mpt(**arguments)
    learn.fit(1, cbs=At("after_batch", lambda learn: time.sleep(0.05), None))
    opened()
    learn.fit(1, cbs=At("after_batch", lambda learn: time.sleep(0.05), None))
    assert cache(learn) is None and opened() == COUNT and not learn.mpt.plan.loader


def test_nothing_outlives_ctrl_c_to_fp32_or_the_learner(files):
    learn, stock, threads = (
        make(files).to_mpt(),
        fv.PILImage.create.__func__.__globals__["load_image"],
        threading.active_count(),
    )
    learn.fit(1)
    os.utime(files[20])
    with pytest.raises(KeyboardInterrupt):
        learn.fit(1, cbs=At("after_loss", raising(KeyboardInterrupt), 1))
    assert threading.active_count() == threads and fv.PILImage.create.__func__.__globals__["load_image"] is stock
    learn.fit(1, cbs=At("after_batch", lambda learn: learn.dls.test_dl(files[:2]).one_batch(), 1))
    for end in ("to_fp32", "delete"):
        learn.to_mpt().fit(1)
        memory = weakref.ref(cache(learn).memory)
        learn = learn.to_fp32() if end == "to_fp32" else gc.collect()
        gc.collect()
        assert memory() is None


def test_batches_are_sent_one_ahead(files, card, monkeypatch):
    events = []

    class Copier:
        def __init__(self, device):
            pass

        def send(self, batch):
            events.append("sent")
            return lambda: batch

    monkeypatch.setitem(COPIERS, "cpu", Copier)
    learners = []
    for convert in (lambda learn: learn, lambda learn: learn.to_mpt()):
        learners.append(learn := make(files, workers=2))
        convert(learn.dls.to(card) and learn).fit(1)
        events.clear()
        learn.fit(1, cbs=At("before_batch", lambda learn: events.append("step"), None))
    assert_same_batches(*learners)
    assert card == "cuda" or events[:4] == ["sent", "sent", "step", "sent"]
    assert "copied to the card ahead" in learn.mpt.plan.reasons["loader"]


@pytest.mark.cuda
def test_a_forked_worker_can_free_a_batch_that_was_sent_ahead():
    device = torch.device("cuda", 0)
    held = [COPIERS["cuda"](device).send(torch.ones(4))()]
    worker = multiprocessing.get_context("fork").Process(target=held.clear)
    worker.start()
    worker.join()
    assert worker.exitcode == 0 and held[0].tolist() == [1] * 4
