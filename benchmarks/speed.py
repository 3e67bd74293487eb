"Steady steps against fastai's fp32 and a hand-tuned loop, in interleaved rounds: python -m benchmarks.speed"

import argparse
import gc
from collections import defaultdict
from collections.abc import Callable
from statistics import geometric_mean, median

import torch

from benchmarks.common import print_row, ratios, spread, turns
from benchmarks.contenders import Fastai, Peer
from benchmarks.workloads import DEVICE, GROUPS, Workload
from fastai_mpt.core.hardware import describe
from fastai_mpt.core.messages import first_line

HARDWARE = describe(DEVICE)
Times = dict[str, list[float]]  # the seconds of a step, round by round, for each contender


def peers(workload: Workload, args: argparse.Namespace) -> dict[str, Callable[[int], float]]:
    "On a GPU the peer is the best of three ways in 16 bits; on a CPU, the better of two types"
    precision = args.precision or HARDWARE.candidate
    if DEVICE.type != "cuda":
        return {f"peer {each}": Peer(workload, each) for each in ("fp32", precision) if each}
    made: dict[str, Callable[[int], float]] = {}
    for way in args.ways:
        try:
            made[f"peer {way}"] = Peer(workload, precision or "fp32", way)
        except Exception as error:
            print(f"({workload.name}: no {way} peer, since {first_line(error)})", flush=True)
    return made


def contenders(workload: Workload, args: argparse.Namespace) -> dict[str, Fastai]:
    asked = {"precision": args.precision} if args.precision else {}
    conversions: dict[str, Callable] = {"fp32": lambda learn: learn, "to_mpt": lambda learn: learn.to_mpt(**asked)}
    if args.compile:
        conversions["compile"] = lambda learn: learn.to_mpt(**asked, compile=True)
    if args.least:
        conversions["least"] = lambda learn: learn.to_mpt(**asked, memory="least")
    if DEVICE.type == "cuda":
        conversions["to_fp16"] = lambda learn: learn.to_fp16()
    return {name: Fastai(workload, convert) for name, convert in conversions.items()}


def measure(workload: Workload, args: argparse.Namespace) -> tuple[Times, str]:
    "The timings, and what ran"
    learners = contenders(workload, args)
    for name in {"to_mpt", "compile"} & learners.keys():
        learners[name](args.steps)  # the fit in which it learns
    runs: dict[str, Callable[[int], float]] = {**learners, **peers(workload, args)}
    steps = max(2, round(args.seconds / {name: run(1) for name, run in runs.items()}["fp32"]))
    times: Times = defaultdict(list)
    for name in turns(list(runs), args.rounds):
        times[name].append(runs[name](steps))
        if DEVICE.type == "cuda":
            torch.cuda.empty_cache()
    best = min((name for name in times if name.startswith("peer")), key=lambda name: median(times[name]))
    mpt = learners["to_mpt"].learn.mpt
    return times | {"peer": times[best]}, f"{mpt.plan.pin(mpt.options)}; {best}"


def row_of(workload: Workload, times: Times) -> dict[str, str]:
    pairs = [
        ("peer", "fp32"),
        ("to_fp16", "fp32"),
        ("to_mpt", "fp32"),
        ("to_mpt", "peer"),
        ("compile", "peer"),
        ("least", "fp32"),
    ]
    row = {"workload": workload.name, "batch": str(workload.input_shape[0])}
    row["fp32 samples/s"] = f"{workload.input_shape[0] / median(times['fp32']):.0f}"
    return row | {
        f"{name} / {base}": spread(ratios(times[base], times[name])) for name, base in pairs if {name, base} <= {*times}
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    everything = {workload.name: [workload] for group in GROUPS.values() for workload in group} | GROUPS
    parser.add_argument("which", nargs="*", default=["main", "small"], help=f"any of {list(everything)}")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=1.5, help="for each contender in each round")
    parser.add_argument("--steps", type=int, default=10, help="that to_mpt() trains before it is timed")
    parser.add_argument("--precision", choices=["fp16", "bf16"], help="for to_mpt and the peer; by default their own")
    parser.add_argument("--ways", nargs="+", default=["eager", "graphs", "compiled"], help="of the peer, on a GPU")
    parser.add_argument("--compile", action="store_true", help="also run to_mpt(compile=True)")
    parser.add_argument("--least", action="store_true", help="also run to_mpt(memory='least')")
    args = parser.parse_args()
    if unknown := [name for name in args.which if name not in everything]:
        parser.error(f"{unknown[0]!r} is not a workload. Use any of {list(everything)}.")
    native = ", ".join(HARDWARE.native) or "none"
    print(
        f"{HARDWARE.name}, {torch.get_num_threads()} threads, native 16-bit types: {native}; torch {torch.__version__}"
    )
    print(f"Speed ratios are medians of {args.rounds} rounds, with the lowest and highest.\n")
    outcomes, plans = {}, []
    for index, workload in enumerate(workload for name in args.which for workload in everything[name]):
        outcomes[workload.name], plan = measure(workload, args)
        print_row(row_of(workload, outcomes[workload.name]), index == 0)
        plans.append(f"- {workload.name}: {plan}")
        gc.collect()
    print("", *plans, "", sep="\n")
    if all(workload.name in outcomes for workload in GROUPS["main"]):
        for name in ("to_mpt", "compile")[: 1 + args.compile]:
            each = [median(ratios(outcomes[w.name]["peer"], outcomes[w.name][name])) for w in GROUPS["main"]]
            print(f"{name} / peer, geometric mean of the main five: {geometric_mean(each):.2f}")


if __name__ == "__main__":
    main()
