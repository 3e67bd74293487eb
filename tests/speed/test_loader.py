"The loader's shortcuts give exactly the batches of stock fastai"

import gc
import random
import shutil
import time
import weakref

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from fastai.tabular.all import TabularDataLoaders, tabular_learner
from fastai.vision import all as fv
from PIL import Image, UnidentifiedImageError
from torch import nn

from fastai_mpt.speed import loader as loader_module
from fastai_mpt.speed.cache import shared_cache
from support import At, raising, silent

COUNT = 24


@pytest.fixture
def files(tmp_path, monkeypatch):
    "Pictures and their masks. Any wait counts, so that the outcome does not hang on the machine's speed"
    monkeypatch.setattr(loader_module, "WORTH", 0)
    shared_cache().shrink(0, None)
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
    assert "cache of decoded files holds" in ours.mpt.plan.reasons["loader"]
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
    assert 35e3 < shared_cache().nbytes <= 45e3 and 8 < opened() < COUNT - 5
    assert "did not fit" in learn.mpt_report().notes["loader"]
    assert "loader=45000" in learn.mpt.plan.pin(learn.mpt.options)


@pytest.mark.parametrize("arguments", [{"loader": False}, {"memory": "least"}, {}])
def test_nothing_is_held_when_it_is_off_or_steps_do_not_wait(files, opened, monkeypatch, arguments):
    monkeypatch.setattr(loader_module, "WORTH", 0 if arguments else 0.5)
    learn = make(files).to_mpt(**arguments)
    learn.fit(1, cbs=At("after_batch", lambda learn: time.sleep(0.05), None))
    opened()
    learn.fit(1, cbs=At("after_batch", lambda learn: time.sleep(0.05), None))
    assert shared_cache().nbytes == 0 and opened() == COUNT and not learn.mpt.plan.loader


def random_transforms(pick):
    first = [fv.RatioResize(40), fv.FlipItem(), fv.CropPad(34), fv.RandomCrop(28), scribble]
    last = [
        fv.Resize(16, pick.choice(["crop", "pad", "squish"])),
        fv.RandomResizedCrop(16),
        fv.RandomCrop(16),
        fv.CropPad(16),
    ]
    return [*pick.sample(first, pick.randint(0, 3)), pick.choice(last)]


@pytest.mark.parametrize("seed", range(12))
def test_random_pipelines_give_stock_fastais_batches(files, opened, monkeypatch, seed):
    target, get_y, _ = TASKS[["classes", "masks"][seed % 2]]
    monkeypatch.setitem(TASKS, "random", (target, get_y, lambda: random_transforms(random.Random(seed))))
    (stock := make(files, "random")).fit(2)
    ours = make(files, "random", workers=0).to_mpt()
    opened()
    ours.fit(2)
    assert_same_batches(ours, stock)
    assert opened() == COUNT * (1 + seed % 2)


@pytest.mark.parametrize("workers", [0, 2])
def test_folds_and_predictions_share_the_cache_and_no_learner_is_kept(files, opened, workers):
    (first := make(files, workers=workers).to_mpt()).fit(1)
    second, first = make(files[::-1], workers=workers).to_mpt(), weakref.ref(first)
    test = second.dls.test_dl(files)
    opened()
    second.fit(1), second.get_preds(dl=test), second.tta(n=1)
    gc.collect()
    assert opened() == 0 and first() is None


@pytest.mark.parametrize("workers", [0, 2])
def test_what_this_fit_has_not_read_gives_way(files, opened, tmp_path, workers):
    others = [shutil.copy(file, tmp_path / f"{COUNT + index}.jpg") for index, file in enumerate(files)]
    make(files, workers=workers).to_mpt(loader="200kB").fit(1)
    (learn := make(others, workers=workers).to_mpt(loader="200kB")).fit(3)
    opened()
    learn.fit(1)
    assert opened() == 0 and shared_cache().nbytes <= 200e3


def test_the_fit_goes_on_when_the_cache_fails(files, monkeypatch):
    monkeypatch.setattr("fastai_mpt.speed.cache.Segment.__init__", raising(OSError("Cannot allocate memory")))
    (stock := make(files, workers=2)).fit(1)
    (ours := make(files, workers=2).to_mpt()).fit(1)
    assert_same_batches(ours, stock)


def test_what_was_kept_and_what_was_turned_away_add_up_to_the_data(files):
    (learn := make(files).to_mpt(loader="20kB")).fit(2)
    needed = shared_cache().nbytes + sum(learn.mpt.speedups.loader.turned_away.values())
    make(files).to_mpt().fit(1)
    assert needed == shared_cache().nbytes


def read_scan(path):
    READ.append(path)
    time.sleep(0.005)
    return torch.as_tensor(np.load(path)["pixels"])


READ = []


def scans(folder, reader, workers=0):
    paths = [folder / f"{index}.npz" for index in range(16)]
    for path in paths:
        np.savez(path, pixels=np.ones((3, 4, 4), "float32"))
    block = fv.DataBlock((fv.TransformBlock(reader), fv.RegressionBlock), get_y=lambda path: 1.0)
    dls = block.dataloaders(paths, bs=2, num_workers=workers, device="cpu")
    return silent(fv.Learner(dls, nn.Conv2d(3, 1, 3), lambda output, target: output.mean()))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_reader_of_the_users_is_named_with_a_line_that_caches_it(tmp_path, workers):
    with pytest.warns(UserWarning, match="If read_scan only reads a file") as caught:
        scans(tmp_path, read_scan, workers).to_mpt(loader="1GB").fit(1)
    names = {"joblib": joblib, "read_scan": read_scan}
    exec(str(caught.pop(UserWarning).message).splitlines()[-1], names)
    (learn := scans(tmp_path, names["read_scan"]).to_mpt()).fit(2)
    READ.clear()
    learn.fit(1)
    assert len(READ) <= 1  # the last batch of an epoch may have been dropped so far


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
@pytest.mark.parametrize("call", [lambda learn: learn.fit(2), fv.Learner.get_preds])
def test_workers_that_are_not_forked_are_named_once(files, monkeypatch, method, call):
    monkeypatch.setattr("fastai.data.load.multiprocessing.get_start_method", lambda: method)
    learn = make(files, workers=1).to_mpt(loader="200MB")
    with pytest.warns(UserWarning, match=f"200.0 MB stays empty.*started by {method}.*num_workers=0") as caught:
        call(learn), call(learn)
    assert sum("to_mpt" in str(warning.message) for warning in caught) == 1 and shared_cache().nbytes == 0


class Pairs:
    def __init__(self, keys):
        self.keys = keys

    def __len__(self):
        return len(self.keys)

    def __getitem__(self, index):
        return torch.ones(2), torch.ones(1)


def of_pairs(dataset):
    dls = fv.DataLoaders(*(fv.DataLoader(dataset, bs=4) for _ in range(2)), device="cpu")
    return silent(fv.Learner(dls, nn.Linear(2, 1), fv.MSELossFlat()))


def of_a_table():
    frame = pd.DataFrame({"source": "a.csv", "x": np.arange(40.0), "y": np.arange(40.0)})
    dls = TabularDataLoaders.from_df(frame, cat_names=[], cont_names=["x"], y_names="y", bs=8, device="cpu")
    return silent(tabular_learner(dls, layers=[4]))


@pytest.mark.parametrize(
    "learner, reads_files",
    [
        (of_a_table, False),
        (lambda: of_pairs([(torch.ones(2), torch.ones(1))] * 16), False),
        (lambda: of_pairs(Pairs(np.ones((16, 2)))), False),
        (lambda: of_pairs(Pairs(["A fine film. I gave it 4.5"] * 16)), False),
        (lambda: of_pairs(Pairs(["clips/a.wav"] * 16)), True),
        (lambda: of_pairs(Pairs(pd.DataFrame({"age": range(16), "scan": fv.Path("scan")}))), True),
    ],
)
def test_only_a_loader_that_may_read_files_is_told_to_cache_them(learner, reads_files, monkeypatch, capsys):
    with pytest.warns(UserWarning, match="stays empty.*PILImage.create") as caught:
        learner().to_mpt(loader="1GB").fit(1)
    assert ("joblib" in str(caught[-1].message)) == reads_files
    monkeypatch.setattr(loader_module.Waiting, "seconds", 100)
    learner().to_mpt().fit(2)
    said = capsys.readouterr().out
    assert ("joblib" in said) == said.count("steps wait") == reads_files


def test_the_files_go_with_the_last_learner_that_used_them(files):
    def fitted():
        dls = fv.ImageDataLoaders.from_lists(".", files, [0, 1] * 12, item_tfms=fv.Resize(8), bs=4, num_workers=0)
        learn = silent(fv.Learner(dls, fv.SimpleCNN((3, 4, 2)))).to_mpt()
        learn.fit(1)
        return learn

    learners = [fitted(), fitted()]
    for is_held in (True, True, False):
        gc.collect()
        assert (shared_cache().nbytes > 0) == is_held
        learners = learners[1:]


def test_predictions_only_keep_files_that_they_have_read_before(files, opened):
    learn, counts = make(files).to_mpt(), []
    test = learn.dls.test_dl(files)
    opened()
    for _ in range(3):
        learn.get_preds(dl=test)
        counts.append(opened())
    assert counts == [COUNT, COUNT, 0]
