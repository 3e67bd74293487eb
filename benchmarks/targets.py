"The measurements behind `gpu_check`, as lines of JSON in a file: python -m benchmarks.targets fits|steps FILE"

import argparse
import io
import json
import tempfile
import traceback
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
from torch import nn

from benchmarks import fits
from benchmarks.common import in_new_process
from benchmarks.contenders import Peer, searching
from benchmarks.gpu_check import FITS, STEPS
from benchmarks.tasks import TASKS, write_pictures
from benchmarks.workloads import AT_FULL_SIZE, DEVICE, ON_GPU, Workload
from fastai_mpt.core.device import now
from fastai_mpt.core.hardware import describe

# Without a GPU everything is tiny, which only shows that it runs.
LEAD_IN, TIMED = (30, 50) if ON_GPU else (1, 2)  # steps; the first ones plan, check, and record the graph


def warm_fit(name: str, contender: str, folder: Path) -> fits.Outcome:
    "A whole fit, in a process that has loaded the GPU's libraries, as a notebook's earlier cells have"
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(8, 8)).to(DEVICE)
    model(torch.randn(4, 3, 3, 3, device=DEVICE)).sum().backward()
    return fits.fit(name, contender, folder)


def whole_fit(name: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        write_pictures(Path(folder), TASKS[name].pictures)
        ours, theirs = (in_new_process(warm_fit, name, who, Path(folder)) for who in ("to_mpt", "to_fp16"))
    return {"theirs": theirs.seconds, "ours": ours.seconds, "plan": ours.plan}


def our_step(workload: Workload) -> tuple[float, str]:
    "The seconds of a steady step of `to_mpt()`, timed inside the loader, since a callback would change the step"
    learn, times = workload.learner((LEAD_IN + TIMED + 1, 0)).to_mpt(), list[float | None]()

    def note_time(batch: Any) -> Any:
        times.append(now(DEVICE) if len(times) in (LEAD_IN, LEAD_IN + TIMED) else None)
        return batch

    learn.dls.train.after_batch = note_time
    with redirect_stdout(io.StringIO()), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Your generator is empty")  # there is no validation set
        learn.fit(1)
    start, end = filter(None, times)
    return (end - start) / TIMED, learn.mpt.plan.pin(learn.mpt.options)


def bare_step(workload: Workload) -> float:
    "The seconds of a step of the hand-tuned loop, with its forward pass, backward pass and update in one CUDA graph"
    peer = Peer(workload, describe(DEVICE).candidate or "fp32")
    step: Callable[[], None] = peer.step
    if DEVICE.type == "cuda":
        for group in peer.opt.param_groups:
            group["capturable"] = True
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with searching():
            with torch.cuda.stream(stream):  # the libraries set themselves up for each stream
                peer.step()
                peer.step()
            with torch.cuda.graph(graph, stream=stream):
                peer.step()
        step = graph.replay
    step()
    start = now(DEVICE)
    for _ in range(TIMED):
        step()
    return (now(DEVICE) - start) / TIMED


def steady_step(name: str) -> dict[str, Any]:
    ours, plan = in_new_process(our_step, AT_FULL_SIZE[name])
    return {"theirs": in_new_process(bare_step, AT_FULL_SIZE[name]), "ours": ours, "plan": plan}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["fits", "steps"])
    parser.add_argument("file", type=Path)
    parser.add_argument("names", nargs="*", help=f"by default all of {FITS}, or of {STEPS}")
    args, has_failed = parser.parse_args(), False
    measure, names = (whole_fit, FITS) if args.part == "fits" else (steady_step, STEPS)
    if unknown := [name for name in args.names if name not in names]:
        parser.error(f"{unknown[0]!r} is not one of the {args.part}. Use any of {names}.")
    for name in args.names or names:
        try:
            result = measure(name)
        except Exception:  # the others are still worth having
            print(f"{name} failed:", traceback.format_exc(), sep="\n", flush=True)
            has_failed = True
            continue
        with args.file.open("a", encoding="utf-8") as file:
            print(json.dumps({"part": args.part, "name": name} | result), file=file)
        print(f"{name}: {result['plan']}", flush=True)
    return has_failed


if __name__ == "__main__":
    raise SystemExit(main())
