"Whole fits by the stopwatch, each in a new process, in interleaved rounds: python -m benchmarks.fits"

import argparse
import io
import os
import tempfile
from collections import defaultdict
from contextlib import redirect_stdout
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch
from fastai.torch_core import set_seed

from benchmarks.common import in_new_process, print_row, ratios, spread, turns
from benchmarks.contenders import PlainAutocast
from benchmarks.tasks import GROUPS, TASKS, write_pictures
from benchmarks.workloads import DEVICE
from fastai_mpt.core.device import Peak, now
from fastai_mpt.core.hardware import describe


class Outcome(NamedTuple):
    seconds: float
    peak: float  # bytes: allocated on a GPU; on a CPU resident, without the loader's cache and its workers
    cache: float
    plan: str


def plain_bf16(learn: Any) -> None:
    learn.add_cb(PlainAutocast(torch.bfloat16)).model.to(memory_format=torch.channels_last)


CONTENDERS = {
    "fp32": lambda learn: None,
    "to_mpt": lambda learn: learn.to_mpt(),
    "to_fp16": lambda learn: learn.to_fp16(),
    "to_mpt fp16": lambda learn: learn.to_mpt("fp16"),
    "plain bf16": plain_bf16,
    "no loader": lambda learn: learn.to_mpt(loader=False),
}


def fit(name: str, contender: str, folder: Path) -> Outcome:
    set_seed(0)
    learn, peak = TASKS[name].make(folder, TASKS[name].pictures), Peak(DEVICE)
    with redirect_stdout(io.StringIO()):
        start = now(DEVICE)
        CONTENDERS[contender](learn)
        TASKS[name].train(learn)
        seconds = now(DEVICE) - start
    if not hasattr(learn, "mpt"):
        return Outcome(seconds, peak.read() or 0, 0, "")
    highest = max(peak.read() or 0, learn.memory_meter.peak or 0)  # the meter also counts what a CUDA graph holds
    return Outcome(seconds, highest, learn.mpt.speedups.loader.nbytes, learn.mpt.plan.pin(learn.mpt.options))


def row_of(name: str, runs: dict[str, list[Outcome]]) -> dict[str, str]:
    seconds = {contender: [run.seconds for run in each] for contender, each in runs.items()}
    peaks = {contender: median(run.peak for run in each) for contender, each in runs.items()}
    row = {"fit": name, "fp32 seconds": f"{median(seconds['fp32']):.1f}", "fp32 MB": f"{peaks['fp32'] / 1e6:.0f}"}
    for contender in list(runs)[1:]:
        row[f"{contender}: speed"] = spread(ratios(seconds["fp32"], seconds[contender]))
        row[f"{contender}: memory"] = f"{peaks[contender] / peaks['fp32']:.2f}"
    if "to_fp16" in runs:
        stock = list(map(min, seconds["fp32"], seconds["to_fp16"]))
        row["to_mpt over the faster of both"] = spread(ratios(stock, seconds["to_mpt"]))
    return row | {"cache MB": f"{runs['to_mpt'][-1].cache / 1e6:.0f}"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("which", nargs="*", default=["models", "loader", "serving"], help=f"any of {[*GROUPS, *TASKS]}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rivals", nargs="*", choices=list(CONTENDERS)[2:], help="by default the device's 16-bit ones")
    args = parser.parse_args()
    if unknown := [name for name in args.which if name not in {*GROUPS, *TASKS}]:
        parser.error(f"{unknown[0]!r} is not a fit. Use any of {[*GROUPS, *TASKS]}.")
    names, hardware = [name for chosen in args.which for name in GROUPS.get(chosen, [chosen])], describe(DEVICE)
    usual = ["to_fp16", "to_mpt fp16"] if DEVICE.type == "cuda" else []
    if "bf16" in hardware.native:
        usual.append("plain bf16")
    contenders = ["fp32", "to_mpt", *(usual if args.rivals is None else args.rivals)]
    simulated = "Simulated " if "VIRTUAL_GPU" in os.environ else ""
    print(f"{simulated}{hardware.name}, torch {torch.__version__}. Over stock fp32: medians of {args.rounds} rounds.\n")
    plans = []
    with tempfile.TemporaryDirectory() as folder:
        write_pictures(Path(folder), max(TASKS[name].pictures for name in names))
        for name in names:
            runs: dict[str, list[Outcome]] = defaultdict(list)
            for contender in turns(contenders, args.rounds):
                runs[contender].append(in_new_process(fit, name, contender, Path(folder)))
            print_row(row_of(name, runs), name == names[0])
            plans.append(f"- {name}: {' or '.join(dict.fromkeys(run.plan for run in runs['to_mpt']))}")
    print("", *plans, sep="\n")


if __name__ == "__main__":
    main()
