"A second fold, and the joblib recipe for a reader of one's own: python -m benchmarks.reading"

import argparse
import io
import tempfile
import time
from collections import defaultdict
from contextlib import redirect_stdout
from pathlib import Path
from statistics import mean

import joblib
import numpy as np
import torch
from fastai.learner import Learner
from fastai.vision import all as vision
from PIL import Image

from benchmarks.common import in_new_process, ratios, spread, turns
from benchmarks.tasks import DISTINCT, small_cnn, write_pictures
from benchmarks.workloads import DEVICE


def seconds_of(learn: Learner, epochs: int) -> list[float]:
    "Of each epoch, with its validation; the first includes the start of the fit"
    ends = [time.perf_counter()]
    with redirect_stdout(io.StringIO()):
        learn.to_mpt().fit(epochs, cbs=vision.Callback(after_epoch=lambda cb: ends.append(time.perf_counter())))
    return np.diff(ends).tolist()


def second_fold(folder: Path) -> float:
    "Its first epoch over its later ones"
    first, *later = [seconds_of(small_cnn(vision.Resize, 0, folder, DISTINCT), epochs) for epochs in (1, 4)][1]
    return first / mean(later)


def read_file(path: Path) -> np.ndarray:
    return np.load(path)["pixels"][::4, ::4].copy()


def own_reader(folder: Path, is_cached: bool) -> float:
    "The seconds of eight epochs on compressed arrays, with the cache empty at the start"
    with tempfile.TemporaryDirectory() as cache:
        reader = joblib.Memory(cache, verbose=0).cache(read_file) if is_cached else read_file
        arrays = vision.TransformBlock([lambda path: torch.from_numpy(reader(path)).permute(2, 0, 1) / 255])
        block = vision.DataBlock((arrays, vision.CategoryBlock), get_y=lambda path: int(path.stem) % 2)
        dls = block.dataloaders(sorted(folder.glob("*.npz")), bs=32, num_workers=0, device=DEVICE)
        return sum(seconds_of(Learner(dls, vision.SimpleCNN((3, 16, 32, 2))), 8))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as name:
        write_pictures(folder := Path(name), DISTINCT)
        folds = [in_new_process(second_fold, folder) for _ in range(rounds)]
        print(f"A second fold's first epoch, over its later ones: {spread(folds)}")
        for picture in sorted(folder.glob("*.jpg"))[:320]:
            np.savez_compressed(picture.with_suffix(".npz"), pixels=np.asarray(Image.open(picture)))
        times = defaultdict(list)
        for way in turns(["plain", "joblib"], rounds):
            times[way].append(in_new_process(own_reader, folder, way == "joblib"))
        print(f"The speed of a fit with joblib.Memory around its reader: {spread(ratios(*times.values()))}")


if __name__ == "__main__":
    main()
