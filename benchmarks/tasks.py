"The whole fits that the benchmark runs, on data that it makes"

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from fastai import collab
from fastai.learner import Learner
from fastai.tabular import all as tabular
from fastai.text import all as text
from fastai.vision import all as vision
from PIL import Image

from benchmarks.workloads import AT_FULL_SIZE, DEVICE, ON_GPU, Workload, from_timm

DISTINCT = 640  # pictures; further files are copies


def write_pictures(folder: Path, count: int) -> None:
    "JPEGs of 500x375 with about as much detail as photographs have, and a mask for each"
    rng = np.random.default_rng(0)
    for index in range(count):
        if index >= DISTINCT:
            (folder / f"{index}.jpg").write_bytes((folder / f"{index % DISTINCT}.jpg").read_bytes())
            continue
        shapes = np.asarray(Image.fromarray(rng.integers(0, 256, (24, 32, 3), np.uint8)).resize((500, 375)))
        pixels = (shapes + rng.normal(0, 10, shapes.shape)).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(folder / f"{index}.jpg", quality=85)
        Image.fromarray(shapes[..., 0] // 128).save(folder / f"{index}.png")


@dataclass
class Task:
    "A Learner, and the calls that train it"

    make: Callable[..., Learner]  # from the folder of pictures, and their number
    train: Callable[[Learner], object]
    pictures: int = 0


def pictures(folder: Path, count: int, tfms: Any, bs: int, workers: int = 0, masks: bool = False, **more: Any) -> Any:
    target = vision.MaskBlock(["dark", "light"]) if masks else vision.CategoryBlock
    get_y = (lambda path: path.with_suffix(".png")) if masks else (lambda path: int(path.stem) % 2)
    block = vision.DataBlock(
        (vision.ImageBlock, target), get_y=get_y, splitter=vision.RandomSplitter(seed=0), item_tfms=tfms, **more
    )
    return block.dataloaders(
        [folder / f"{index}.jpg" for index in range(count)], bs=bs, num_workers=workers, device=DEVICE
    )


def classifier(arch: Callable, size: Any, bs: int, workers: int, folder: Path, count: int) -> Learner:
    learn = vision.vision_learner(pictures(folder, count, vision.Resize(size), bs, workers), arch, pretrained=False)
    learn.freeze()  # as a pretrained one comes
    return learn


def first_lesson(folder: Path, count: int) -> Learner:
    size, bs, workers = (224, 64, min(8, os.cpu_count() or 1)) if ON_GPU else (32, 4, 0)
    dls = pictures(folder, count, vision.Resize(size), bs, workers, batch_tfms=vision.aug_transforms())
    return vision.vision_learner(dls, vision.resnet34, pretrained=False, metrics=vision.accuracy)


def without_loading(workload: Workload, batches: int, *unused: Any) -> Learner:
    return workload.learner((batches, 2) if ON_GPU else (2, 1))


def ready_to_predict(workload: Workload, *unused: Any) -> Learner:
    return workload.learner((2, 200))


def with_callback(callback: Callable, *unused: Any) -> Learner:
    return without_loading(AT_FULL_SIZE["resnet18"], 150).add_cb(callback())


class LogsTheRate(vision.Callback):
    "Stands for any callback of the user's own that looks at each batch"

    def after_batch(self) -> None:
        self.rate = self.opt.hypers[-1]["lr"]


class Classifies(torch.nn.Module):
    "A Hugging Face model of `kind` for two classes"

    def __init__(self, kind: str) -> None:
        super().__init__()
        import transformers  # only here, since it is slow to import

        config = transformers.AutoConfig.for_model(kind, num_hidden_layers=6, pad_token_id=0, use_cache=False)
        self.model = transformers.AutoModelForSequenceClassification.from_config(config)

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return self.model(tokens, attention_mask=mask).logits


def sentences(kind: str, lengths: list[int], *unused: Any) -> Learner:
    "100 batches of 16 sentences, each batch padded to one of `lengths`"
    batches = []
    for length in np.random.default_rng(0).choice(lengths, 102).tolist():
        mask = torch.arange(length) < torch.randint(length // 2, length, (16, 1))
        batch = torch.randint(1, 30_000, (16, length)), mask.long(), torch.randint(2, (16,))
        batches.append(tuple(tensor.to(DEVICE) for tensor in batch))
    dls = vision.DataLoaders(
        *(vision.DataLoader(part, bs=None) for part in (batches[:100], batches[100:])), device=DEVICE
    )
    return Learner(dls, Classifies(kind).to(DEVICE), vision.CrossEntropyLossFlat())


def unet(folder: Path, count: int) -> Learner:
    return vision.unet_learner(
        pictures(folder, count, vision.Resize(64), 8, masks=True), vision.resnet18, pretrained=False
    )


def small_cnn(tfms: Callable, workers: int, folder: Path, count: int, masks: bool = False) -> Learner:
    dls = pictures(folder, count, tfms(96), 32, workers, masks)
    if masks:
        return Learner(dls, torch.nn.Sequential(vision.ConvLayer(3, 4), torch.nn.Conv2d(4, 2, 1)))
    return Learner(dls, vision.SimpleCNN((3, 16, 32, 2)))


def table(*unused: Any) -> Learner:
    rng = np.random.default_rng(0)
    numbers = {f"x{i}": rng.normal(size=30_000) for i in range(6)}
    kinds = {f"c{i}": rng.integers(0, 5 + 10 * i, 30_000) for i in range(6)}
    frame = pd.DataFrame(numbers | kinds | {"y": (numbers["x0"] > kinds["c0"] - 2).astype(str)})
    procs = [tabular.Categorify, tabular.Normalize]
    dls = tabular.TabularDataLoaders.from_df(frame, ".", procs, list(kinds), list(numbers), "y", bs=64, device=DEVICE)
    return tabular.tabular_learner(dls)


def ratings(*unused: Any) -> Learner:
    users, items = np.random.default_rng(0).integers(0, 1000, (2, 30_000))
    frame = pd.DataFrame({"user": users, "item": items, "rating": (users + items) % 5 + 1.0})
    return collab.collab_learner(collab.CollabDataLoaders.from_df(frame, bs=64, device=DEVICE), y_range=(0, 5.5))


def language_model(*unused: Any) -> Learner:
    loaders = [text.LMDataLoader([torch.randint(2000, (n,))], bs=16, seq_len=36, device=DEVICE) for n in (7000, 1200)]
    dls = text.DataLoaders(*loaders, device=DEVICE)
    dls.vocab = list(map(str, range(2000)))
    return text.language_model_learner(dls, text.AWD_LSTM, pretrained=False)


def epochs(count: int) -> Callable[[Learner], object]:
    return lambda learn: learn.fit_one_cycle(count, 1e-3)


def fine_tune(count: int) -> Callable[[Learner], object]:
    return lambda learn: learn.fine_tune(count, freeze_epochs=count)


def predict_singly(learn: Learner) -> object:
    return [learn.predict(path) for path in learn.dls.valid.items]


HALF_THE_BATCH = replace(AT_FULL_SIZE["resnet18"], input_shape=(32, 3, 128, 128))
RESNET18 = partial(classifier, vision.resnet18, 64, 32, 0)
RESNET50 = partial(classifier, vision.resnet50, *((224, 64, 8) if ON_GPU else ((88, 160), 16, 0)))
GROUPS = {
    "models": {
        "resnet18": Task(RESNET18, fine_tune(1), 320),
        "resnet50": Task(RESNET50, fine_tune(2), 3200 if ON_GPU else 160),
        "unet": Task(unet, epochs(2), 60),
        "text": Task(language_model, epochs(1)),
        "tabular": Task(table, epochs(2)),
        "collab": Task(ratings, epochs(2)),
    },
    "loader": {
        "resize": Task(partial(small_cnn, vision.Resize, 0), epochs(8), 640),
        "resize-workers": Task(partial(small_cnn, vision.Resize, 2), epochs(8), 640),
        "random-crop": Task(partial(small_cnn, vision.RandomResizedCrop, 0), epochs(8), 640),
        "masks": Task(partial(small_cnn, vision.Resize, 0, masks=True), epochs(8), 640),
    },
    "serving": {
        "predict": Task(RESNET18, predict_singly, 320),
        "get_preds": Task(RESNET18, Learner.get_preds, 1280),
        "get_preds-long": Task(RESNET18, Learner.get_preds, 6400),
    },
    "gpu": {
        "first-lesson": Task(first_lesson, lambda learn: learn.fine_tune(2), 1280 if ON_GPU else 10),
        **{
            f"{name}-ready": Task(partial(without_loading, workload, 150 if name == "resnet18" else 30), epochs(3))
            for name, workload in AT_FULL_SIZE.items()
        },
    },
    "python-bound": {  # for a GPU
        "logged": Task(partial(with_callback, LogsTheRate), epochs(3)),
        "mixup": Task(partial(with_callback, vision.MixUp), epochs(3)),
        "resnet18-32": Task(partial(without_loading, HALF_THE_BATCH, 150), epochs(3)),
        "efficientnet": Task(partial(without_loading, from_timm("efficientnet_b0", (32, 3, 160, 160)), 100), epochs(3)),
        "bert": Task(partial(sentences, "bert", [128]), epochs(3)),
        "bert-ragged": Task(partial(sentences, "bert", [48, 64, 64, 80, 80, 96, 112, 128]), epochs(3)),
        "gpt2-classifier": Task(partial(sentences, "gpt2", [64]), epochs(3)),
    },
    "predictions": {  # for a GPU
        f"{name}-predictions": Task(partial(ready_to_predict, AT_FULL_SIZE[name]), Learner.get_preds)
        for name in ("resnet18", "resnet50")
    },
    "large": {"resize-6400": Task(partial(small_cnn, vision.Resize, 0), epochs(8), 6400)},
}
TASKS = {name: task for group in GROUPS.values() for name, task in group.items()}
