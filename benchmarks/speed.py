"to_mpt() against fastai's fp32 and a hand-tuned loop, in interleaved rounds: python -m benchmarks.speed"

import argparse
import gc
from collections.abc import Callable
from dataclasses import dataclass
from statistics import geometric_mean, median

import torch
from fastai.callback.channelslast import ChannelsLast  # noqa: F401  (adds to_channelslast)

from benchmarks.contenders import Fastai, Peer
from benchmarks.workloads import DEVICE, GROUPS, Workload
from fastai_mpt.hardware.device import describe
from fastai_mpt.hardware.peaks import matrix_peak
from fastai_mpt.measure.memory import step_peak
from fastai_mpt.plan.plan import Plan
from fastai_mpt.rehearsal.ops import recording
from fastai_mpt.rehearsal.outside import rehearse

HARDWARE = describe(DEVICE)


@dataclass
class Outcome:
    "The seconds of a step, round by round, for each contender"

    times: dict[str, list[float]]

    def ratios(self, name: str, baseline: str) -> list[float]:
        return [base / own for base, own in zip(self.times[baseline], self.times[name], strict=True)]

    def speedup(self, name: str, baseline: str) -> str:
        ratios = self.ratios(name, baseline)
        return f"{median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"


def contenders(workload: Workload, args: argparse.Namespace) -> dict[str, Callable[[int], float]]:
    conversions: dict[str, Callable] = {"fp32": lambda learn: learn, "to_mpt": lambda learn: learn.to_mpt()}
    if args.compile:
        conversions["compile"] = lambda learn: learn.to_mpt(compile=True)
    if args.meters:
        conversions["no meters"] = lambda learn: learn.to_mpt("fp32", meters=False)
        conversions["meters"] = lambda learn: learn.to_mpt("fp32")
    if DEVICE.type == "cuda":
        conversions["to_fp16"] = lambda learn: learn.to_fp16()
        conversions["to_channelslast"] = lambda learn: learn.to_channelslast()
    peers = {f"peer {precision}": Peer(workload, precision) for precision in ("fp32", HARDWARE.candidate) if precision}
    return {**{name: Fastai(workload, convert) for name, convert in conversions.items()}, **peers}


def interleave(runs: dict[str, Callable[[int], float]], rounds: int, seconds: float) -> Outcome:
    warm = {name: run(1) for name, run in runs.items()}
    steps, names = max(2, round(seconds / warm["fp32"])), list(runs)
    times: dict[str, list[float]] = {name: [] for name in names}
    for index in range(rounds):
        first = index % len(names)  # each goes first in turn
        for name in names[first:] + names[:first]:
            times[name].append(runs[name](steps))
    times["peer"] = min((own for name, own in times.items() if name.startswith("peer")), key=median)
    return Outcome(times)


def warm_race_seconds(workload: Workload) -> float:
    "The cost of planning once the libraries have loaded and chosen their kernels"
    again = Fastai(workload, lambda learn: learn.to_mpt())
    again(1)
    return again.learn.mpt.planner.seconds


def measure(workload: Workload, args: argparse.Namespace) -> tuple[dict[str, str], Outcome, str]:
    "The table row, the timings and the plan"
    runs = contenders(workload, args)
    ours = runs["to_mpt"]
    assert isinstance(ours, Fastai)
    ours(1)
    mpt, cold = ours.learn.mpt, ours.learn.mpt.planner.seconds
    warm = warm_race_seconds(workload)
    outcome = interleave(runs, args.rounds, args.seconds)
    fp32_step = median(outcome.times["fp32"])
    with rehearse(ours.learn) as stage:
        memory = [step_peak(stage, plan) / 1e6 for plan in (Plan(), mpt.plan)] if workload.training else []
        stage.training = workload.training
        with stage.following(Plan()) as execution, recording(stage.model) as ops:
            stage.passes(execution)
    rate = sum(op.flops for op in ops) / median(outcome.times["to_mpt"])
    row = {
        "workload": workload.name,
        "fp32 samples/s": f"{workload.input_shape[0] / fp32_step:.0f}",
        "peer / fp32": f"{median(outcome.ratios('peer', 'fp32')):.2f}",
        "to_mpt / fp32": outcome.speedup("to_mpt", "fp32"),
        "to_mpt / peer": outcome.speedup("to_mpt", "peer"),
    }
    optional = {"compile": "peer", "meters": "no meters", "to_fp16": "fp32", "to_channelslast": "fp32"}
    row |= {f"{name} / {base}": outcome.speedup(name, base) for name, base in optional.items() if name in runs}
    row |= {
        "race, in steps, cold / warm": f"{cold / fp32_step:.0f} / {warm / fp32_step:.0f}",
        "start of a pass, in steps": f"{max(0, ours.learn.stopwatch.start_seconds) / fp32_step:.1f}",
        "MB, fp32 / to_mpt": " / ".join(f"{size:.0f}" for size in memory),
        "of matrix peak": f"{rate / matrix_peak(DEVICE, mpt.plan.dtype):.0%}",
    }
    plan = mpt.plan.pin(mpt.options) + (f"; replayed {mpt.replays}" if mpt.replays.calls else "")
    if isinstance(compiled := runs.get("compile"), Fastai):
        plan += f"; compiling {compiled.learn.mpt.compiled.outcome}"
    return row, outcome, plan


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    everything = {workload.name: [workload] for group in GROUPS.values() for workload in group} | GROUPS
    parser.add_argument("which", nargs="*", default=["main", "small", "modes"], help=f"any of {list(everything)}")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=1.5, help="for each contender in each round")
    parser.add_argument("--compile", action="store_true", help="also run to_mpt(compile=True)")
    parser.add_argument("--meters", action="store_true", help="also measure what the meters cost")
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
        row, outcomes[workload.name], plan = measure(workload, args)
        if index == 0:
            print(f"| {' | '.join(row)} |\n|{'-|' * len(row)}")
        print(f"| {' | '.join(row.values())} |", flush=True)
        plans.append(f"- {workload.name}: {plan}")
        gc.collect()
    print("", *plans, "", sep="\n")
    if all(workload.name in outcomes for workload in GROUPS["main"]):
        for name in ("to_mpt", "compile")[: 1 + args.compile]:
            mean = geometric_mean(median(outcomes[w.name].ratios(name, "peer")) for w in GROUPS["main"])
            print(f"{name} / peer, geometric mean of the main five: {mean:.2f}")


if __name__ == "__main__":
    main()
