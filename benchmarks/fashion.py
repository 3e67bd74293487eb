"""Whole fits on Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research): python -m benchmarks.fashion

fit        time and accuracy of a ResNet-18 over three seeds, fp32 against to_mpt(), planning included
agreement  how many predictions of a fine-tuned timm resnet18.a1_in1k differ from fp32's; downloads its weights
"""

import argparse
import gzip
import itertools
from contextlib import nullcontext
from pathlib import Path
from statistics import median

import numpy as np
import torch
import torch.nn.functional as F
from fastai.data.core import DataLoaders, TfmdDL
from fastai.data.load import DataLoader
from fastai.data.transforms import Normalize
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from fastai.metrics import accuracy
from fastai.torch_core import TensorImage, set_seed
from fastai.vision.augment import aug_transforms
from fastai.vision.core import imagenet_stats
from fastai.vision.learner import create_timm_model, create_vision_model, default_split
from torchvision.models import resnet18

from benchmarks.common import ProductsThroughFp32, print_row
from benchmarks.contenders import PlainAutocast
from benchmarks.workloads import DEVICE
from fastai_mpt.core.device import now
from fastai_mpt.core.hardware import describe
from fastai_mpt.options import DTYPES


def read(folder: Path, part: str, count: int, size: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
    def values(kind: str, header: int) -> torch.Tensor:
        return torch.tensor(
            np.frombuffer(gzip.decompress((folder / f"{part}-{kind}-ubyte.gz").read_bytes()), "B", -1, header)
        )

    images = values("images-idx3", 16).view(-1, 1, 28, 28)[:count] / 255
    images = (F.interpolate(images, size, mode="bilinear").expand(-1, 3, -1, -1) - 0.45) / 0.225
    return list(zip(images, values("labels-idx1", 8)[:count].long(), strict=True))


def learner(args: argparse.Namespace, model: torch.nn.Module, size: int) -> Learner:
    train = DataLoader(read(args.data, "train", args.images, size), 64, shuffle=True, drop_last=True)
    dls = DataLoaders(train, DataLoader(read(args.data, "t10k", 1000, size), 64), device=DEVICE)
    learn = Learner(dls, model, CrossEntropyLossFlat(), metrics=accuracy, splitter=default_split)
    learn.remove_cb(learn.progress).logger = lambda row: None
    return learn


def fit(args: argparse.Namespace) -> None:
    speedups = []
    for seed in range(3):
        seconds = {}
        for name in ("fp32", "to_mpt")[:: -1 if seed % 2 else 1]:
            set_seed(seed)
            learn = learner(args, create_vision_model(resnet18, 10, pretrained=False), 32)
            start = now(DEVICE)
            (learn.to_mpt(args.precision or "auto") if name == "to_mpt" else learn).fit_one_cycle(2, 3e-3)
            seconds[name] = now(DEVICE) - start
            print(f"seed {seed}, {name}: {seconds[name]:.1f} s, accuracy {learn.final_record[-1]:.1%}", flush=True)
        speedups.append(seconds["fp32"] / seconds["to_mpt"])
    print(f"to_mpt / fp32: {median(speedups):.2f} ({min(speedups):.2f}-{max(speedups):.2f})")


def augmented(args: argparse.Namespace, size: int) -> DataLoaders:
    def loader(part: str, count: int, is_training: bool) -> TfmdDL:
        items = [(TensorImage(image * 0.225 + 0.45), label) for image, label in read(args.data, part, count, size)]
        tfms = [*(aug_transforms() if is_training else []), Normalize.from_stats(*imagenet_stats)]
        dl = TfmdDL(items, 64, shuffle=is_training, drop_last=is_training, num_workers=0, after_batch=tfms)
        dl.before_iter = lambda: setattr(dl.after_batch, "split_idx", int(not is_training))
        return dl

    return DataLoaders(loader("train", args.images, True), loader("t10k", 1000, False), device=DEVICE)


def agreement(args: argparse.Namespace) -> None:
    precision = args.precision or "bf16"
    for seed, augment in itertools.product(range(3), (False, True)):
        set_seed(seed)
        learn = learner(args, create_timm_model("resnet18.a1_in1k", 10)[0], 64).to_mpt(precision, verbose=False)
        learn.dls = augmented(args, 64) if augment else learn.dls
        with nullcontext() if precision in describe(DEVICE).native else ProductsThroughFp32():
            learn.fine_tune(1)
            ours, plan = learn.get_preds()[0].argmax(1), learn.mpt.prediction_plan
            exact = learn.to_fp32().get_preds()[0].argmax(1)
            plain = learn.add_cb(PlainAutocast(DTYPES[precision])).get_preds()[0].argmax(1)
        shares = [f"{(predictions != exact).float().mean():.1%}" for predictions in (plain, ours)]
        row = {"seed": str(seed), "aug_transforms": str(augment), "plain autocast": shares[0], "to_mpt": shares[1]}
        print_row(row | {"in fp32": ", ".join(plan.keep_fp32)}, seed == 0 and not augment)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["fit", "agreement"])
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--images", type=int, default=2048, help="to train on")
    parser.add_argument("--precision", help="by default 'auto' for fit and 'bf16' for agreement")
    args = parser.parse_args()
    if not (args.data / "train-images-idx3-ubyte.gz").exists():
        parser.error(f"{args.data} does not hold Fashion-MNIST. On Debian: apt install dataset-fashion-mnist")
    (fit if args.what == "fit" else agreement)(args)


if __name__ == "__main__":
    main()
