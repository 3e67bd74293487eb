"The loader's shortcuts give exactly the batches of stock fastai"

import random
import time

import numpy as np
import pytest
import torch
from fastai.vision import all as fv
from PIL import Image, UnidentifiedImageError
from torch import nn

from fastai_mpt.levers.loader import loader as loader_module
from fastai_mpt.levers.loader.cache import CACHE
from support import At, silent

COUNT = 24


@pytest.fixture
def files(tmp_path, monkeypatch):
    "Pictures and their masks. Any wait counts, so that the outcome does not hang on the machine's speed"
    monkeypatch.setattr(loader_module, "WORTH", 0)
    CACHE.shrink(0, None)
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
    assert draws == expected and reopened == 0
    assert "kept in host memory" in ours.mpt.plan.reasons["loader"]
    assert vars(ours.dls.valid).keys() == vars(stock.dls.valid).keys()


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
    assert 35e3 < CACHE.nbytes <= 45e3 and 8 < opened() < COUNT - 5
    report = learn.mpt_report()
    assert "did not fit" in report.notes["loader"] and "loader=45000" in learn.mpt.plan.pin(learn.mpt.options)


@pytest.mark.parametrize("arguments", [{"loader": False}, {"memory": "least"}, {}])
def test_nothing_is_held_when_it_is_off_or_steps_do_not_wait(files, opened, monkeypatch, arguments):
    monkeypatch.setattr(loader_module, "WORTH", 0 if arguments else 0.5)
    learn = make(files).to_mpt(**arguments)
    learn.fit(1, cbs=At("after_batch", lambda learn: time.sleep(0.05), None))
    opened()
    learn.fit(1, cbs=At("after_batch", lambda learn: time.sleep(0.05), None))
    assert CACHE.nbytes == 0 and opened() == COUNT and not learn.mpt.plan.loader
