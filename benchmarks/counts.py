"What a fit costs, counted, so that any machine gives the same figures: python -m benchmarks.counts"

import io
import sys
import tempfile
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from statistics import median
from types import FrameType
from typing import Any
from unittest.mock import patch

import torch
from fastai.vision import all as vision
from torch import nn

from benchmarks.common import ProductsThroughFp32, print_row
from benchmarks.tasks import GROUPS, write_pictures
from benchmarks.workloads import DEVICE
from benchmarks.workloads import GROUPS as WORKLOADS
from fastai_mpt.choose import multiplications
from fastai_mpt.core import hardware
from fastai_mpt.shadow.watch import Watch

BF16_CPU = hardware.describe_cpu("a CPU with bf16", {"avx512_bf16"})


def passes(name: str, folder: Path) -> dict[str, str]:
    "The forward passes of a default fit where bf16 is native: the model's own, and those of the shadow's twins"
    vision.set_seed(0)
    task, calls, batches = GROUPS["models"][name], list[int](), list[int]()
    learn = task.make(folder, task.pictures)
    forward = learn.model.forward

    def counted(*args: Any) -> Any:  # a hook would change the plan
        calls.append(1)
        return forward(*args)

    vars(learn.model)["forward"] = counted
    learn.add_cb(vision.Callback(before_batch=lambda cb: batches.append(multiplications(learn.model, learn.xb))))
    is_native = "bf16" in hardware.describe(DEVICE).native
    with (
        nullcontext() if is_native else patch.object(hardware, "describe", return_value=BF16_CPU),
        nullcontext() if is_native else ProductsThroughFp32(),
        patch.object(Watch, "findings", autospec=True, side_effect=vars(Watch)["findings"]) as watched,
        redirect_stdout(io.StringIO()),
    ):
        task.train(learn.to_mpt())
    twins = sum(call.args[0].computation.plan.precision != "fp32" for call in watched.call_args_list)
    return {
        "fit": name,
        "multiplications": f"{batches[0]:.0e}",
        "type": learn.mpt.precision,
        "in predictions": learn.mpt.prediction_plan.precision,
        "batches": str(len(batches)),
        "forward passes": str(len(calls) + twins),
    }


def python_calls(convert: Any) -> tuple[float, int]:
    "The calls of a steady step outside the model, and the frames from `all_batches` down to the model's `forward`"
    layers = [vision.ConvLayer(4, 4, 1, act_cls=nn.Identity) for _ in range(52)]  # with ReLU the gradients explode
    model = nn.Sequential(*layers, vision.PoolFlatten(), nn.Linear(4, 2))
    samples = list(zip(torch.randn(96, 4, 2, 2), torch.arange(96) % 2, strict=True))
    dls = vision.DataLoaders(vision.DataLoader(samples, 8), vision.DataLoader(samples[:8], 8), device=DEVICE)
    learn = convert(vision.Learner(dls, model, vision.CrossEntropyLossFlat()).remove_cb(vision.ProgressCallback))
    inside, counts, depths = 0, [0], []

    def count(frame: FrameType, event: str, argument: Any) -> None:
        nonlocal inside
        if frame.f_code is nn.Sequential.forward.__code__ and event in ("call", "return"):
            inside += 1 if event == "call" else -1
            if event == "call" and inside == 1:
                depths.append(frames_below_the_loop(frame))
        elif frame.f_code is vision.Learner.one_batch.__code__ and event == "call":
            counts.append(0)
        if not inside and event in ("call", "c_call"):
            counts[-1] += 1

    with learn.no_logging():
        sys.setprofile(count)
        try:
            learn.fit_one_cycle(1)
        finally:
            sys.setprofile(None)
    return median(counts[4:11]), int(median(depths[4:11]))


def frames_below_the_loop(frame: Any) -> int:
    depth = 0
    while frame.f_code.co_name != "all_batches":
        frame, depth = frame.f_back, depth + 1
    return depth


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_pictures(Path(folder), max(task.pictures for task in GROUPS["models"].values()))
        for index, name in enumerate(sys.argv[1:] or GROUPS["models"]):
            print_row(passes(name, Path(folder)), index == 0)
    print()
    for index, workload in enumerate([*WORKLOADS["main"], *WORKLOADS["small"]]):
        model, x, _ = workload.build()
        count = multiplications(model, (x,))
        print_row({"steady step": workload.name, "multiplications": f"{count:.0e}"}, index == 0)
    print()
    ways = {"fp32": lambda learn: learn, "to_mpt('fp16')": lambda learn: learn.to_mpt("fp16", verbose=False)}
    for name, convert in ways.items():
        calls, depth = python_calls(convert)
        print_row({"step": name, "Python's calls": f"{calls:.0f}", "frames": str(depth)}, name == "fp32")


if __name__ == "__main__":
    main()
