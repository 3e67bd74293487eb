"Python's own time, on models too small to hide it: python -m benchmarks.overhead"

import argparse
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

from fastai.layers import ConvLayer, PoolFlatten
from fastai.learner import Learner
from fastai.losses import BaseLoss
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks.common import print_row, ratios, spread, turns
from benchmarks.contenders import Fastai
from benchmarks.workloads import DEVICE, GROUPS, Workload
from fastai_mpt import seam
from fastai_mpt.core.gradients import Gradients
from fastai_mpt.core.hardware import describe


def tiny_layers() -> nn.Module:
    return nn.Sequential(*(ConvLayer(4, 4, 1) for _ in range(48)), PoolFlatten(), nn.Linear(4, 10))


def wide_layers() -> nn.Module:
    return nn.Sequential(nn.Linear(512, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10))


def fastais_dispatch(handlers: list, event: str, epoch: Any) -> None:
    Learner.__call__.stock(epoch.learn, event)


TINY = Workload("48 tiny ConvLayers", tiny_layers, (8, 4, 4, 4))
SMALL = [
    Workload("one Linear", partial(nn.Linear, 16, 10), (64, 16)),
    Workload("three wide Linears", wide_layers, (8, 512)),
    *GROUPS["small"],
    TINY,
]
WITHOUT: dict[str, Callable] = {
    "dispatch": partial(patch.object, seam, "_dispatch", fastais_dispatch),
    "the flat loss": partial(patch.object, BaseLoss, "_contiguous", BaseLoss._contiguous.stock),
    "releasing gradients": partial(patch.object, Gradients, "release", vars(Gradients)["zero"]),
}


def to_mpt(learn: Learner, **arguments: Any) -> None:
    learn.to_mpt(describe(DEVICE).candidate or "fp32", verbose=False, **arguments)


def checkpointed(learn: Learner) -> None:
    for layer in learn.model[:-2]:
        vars(layer)["forward"] = partial(checkpoint, layer.forward, use_reentrant=False)
    to_mpt(learn)


def gains(workload: Workload, args: argparse.Namespace) -> dict[str, str]:
    "The time of a step without each shortcut, over the time with it"
    run, times = Fastai(workload, to_mpt), defaultdict(list)
    steps = max(5, round(args.seconds / run(20)))
    for name in turns(["all", *WITHOUT], args.rounds):
        with WITHOUT.get(name, nullcontext)():
            times[name].append(run(steps))
    return {"model": workload.name} | {name: spread(ratios(times[name], times["all"])) for name in WITHOUT}


def recomputing(args: argparse.Namespace) -> str:
    "The time of a step with memory='least', over one with torch's checkpoint around the same layers"
    runs = {"ours": Fastai(TINY, partial(to_mpt, memory="least")), "torch": Fastai(TINY, checkpointed)}
    steps, times = max(5, round(args.seconds / max(run(5) for run in runs.values()))), defaultdict(list)
    for name in turns(list(runs), args.rounds):
        times[name].append(runs[name](steps))
    return f"{spread(ratios(times['ours'], times['torch']))}, with {runs['ours'].learn.mpt.plan.memory.blocks} blocks"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--seconds", type=float, default=0.2, help="for each contender in each round")
    args = parser.parse_args()
    print(f"What each shortcut gains: medians of {args.rounds} rounds.\n")
    for workload in SMALL:
        print_row(gains(workload, args), workload is SMALL[0])
    print(f"\nA step of {TINY.name} with memory='least', over torch's checkpoint: {recomputing(args)}")


if __name__ == "__main__":
    main()
