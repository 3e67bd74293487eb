"Whether a GPU meets the targets for speed, in one file and ten minutes: python -m benchmarks.gpu_check"

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import psutil
import torch

FITS = ["first-lesson", "resnet18-ready", "tabular", "resnet50-ready", "vit-ready", "unet-ready", "lstm-ready"]
STEPS = ["resnet18", "resnet50", "vit"]
QUICK = "--rounds 3 --seconds 0.5"
PARTS = {  # each with its seconds and its arguments for Python; what one leaves of its time goes to the next
    "steps": (140, "-m benchmarks.targets steps RESULTS"),
    "fits": (400, "-m benchmarks.targets fits RESULTS"),
    "doctor": (45, "-m fastai_mpt doctor"),
}
FURTHER_PARTS = {  # only if they are named
    "tests": (300, "-m pytest -q -n 4 -m cuda --tb=short"),
    "memory": (120, "-m benchmarks.memory resnet50 --growth --precision fp16"),
    "full": (180, f"-m benchmarks.speed full {QUICK} --ways eager graphs"),
    "compiled": (300, f"-m benchmarks.speed resnet50 mlp {QUICK}"),
}


def run_part(arguments: list[str], seconds: float, path: Path) -> str:
    "Add what Python prints with `arguments` to the file at `path`, and say how it ended"
    with path.open("a", encoding="utf-8") as file:
        environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1"}
        environment["MPLBACKEND"] = "Agg"  # a notebook's own would be inherited
        child = psutil.Popen([sys.executable, *arguments], stdout=file, stderr=subprocess.STDOUT, env=environment)
        try:
            return "failed" if child.wait(seconds) else "finished"
        except psutil.TimeoutExpired:
            for process in (*child.children(recursive=True), child):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            return f"stopped after {seconds:.0f} s"


def table(header: str, names: list[str], results: dict[str, Any], factor: float) -> list[str]:
    "The lines of a table of times, with a row for each of `names`"
    lines = [header, "|-|-|-|-|"]
    for name in names:
        if name in results:
            theirs, ours = results[name]["theirs"], results[name]["ours"]
            lines.append(f"| {name} | {factor * theirs:.1f} | {factor * ours:.1f} | {theirs / ours:.2f} |")
        else:
            lines.append(f"| {name} | | | not run |")
    return lines


def verdict(names: list[str], results: dict[str, Any], target: float, is_lowest: bool) -> str:
    "Two cells: the lowest ratio or the geometric mean, and whether it meets `target`. No target is met by a part"
    ratios = {name: results[name]["theirs"] / results[name]["ours"] for name in names if name in results}
    if not ratios:
        return "| not run"
    figure = min(ratios.values()) if is_lowest else geometric_mean(ratios.values())
    text = f"{figure:.3f} ({min(ratios, key=ratios.__getitem__)})" if is_lowest else f"{figure:.3f}"
    if len(ratios) == len(names):
        return f"{text} | {'met' if figure >= target else 'missed'}"
    outcome = "missed" if is_lowest and figure < target else "not run in full"
    return f"{text}, from {len(ratios)} of {len(names)} | {outcome}"


def summary(results: list[dict[str, Any]]) -> str:
    "Each measurement, and then each target"
    fits, steps = ({row["name"]: row for row in results if row["part"] == part} for part in ("fits", "steps"))
    lines = [
        *table("| whole fit | to_fp16(), s | to_mpt(), s | ratio |", FITS, fits, 1),
        "",
        *table("| steady step | bare graphed loop, ms | to_mpt(), ms | ratio |", STEPS, steps, 1000),
        "",
        "| target | at least | measured | outcome |",
        "|-|-|-|-|",
    ]
    for what, names, found, target, is_lowest in [
        ("whole fits over to_fp16(), lowest", FITS, fits, 0.97, True),
        ("whole fits over to_fp16(), geometric mean", FITS, fits, 1.5, False),
        ("a steady step over the bare graphed loop, lowest", STEPS, steps, 0.8, True),
    ]:
        lines.append(f"| {what} | {target} | {verdict(names, found, target, is_lowest)} |")
    return "\n".join(lines)


def tell(text: str, path: Path) -> None:
    print(text, flush=True)
    with path.open("a", encoding="utf-8") as file:
        print(text, file=file)


def check(parts: dict[str, tuple[int, str]], patience: float, path: Path) -> bool:
    "Run `parts`, and add all that they show to the file at `path`; False if one failed"
    deadline, outcomes = time.monotonic(), []
    with tempfile.TemporaryDirectory() as folder:
        (results := Path(folder, "results.jsonl")).touch()
        for name, (seconds, command) in parts.items():
            tell(f"\n## {name}", path)
            start, deadline = path.stat().st_size, deadline + patience * seconds
            arguments = [str(results) if word == "RESULTS" else word for word in command.split()]
            outcomes.append(run_part(arguments, max(0, deadline - time.monotonic()), path))
            print(path.read_bytes()[start:].decode(errors="replace"), end="")
            tell(f"{name}: {outcomes[-1]}", path)
        rows = [json.loads(line) for line in results.read_text(encoding="utf-8").splitlines()]
    tell(
        f"\n## targets\nEach figure is from one run. A ratio above 1 means that to_mpt() is faster.\n\n{summary(rows)}",
        path,
    )
    return "failed" not in outcomes


def main() -> int:
    parser, every, path = argparse.ArgumentParser(description=__doc__), PARTS | FURTHER_PARTS, Path("gpu-check.txt")
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=f"any of {list(every)}")
    parser.add_argument("--patience", type=float, default=1, help="a factor for each part's time limit")
    args = parser.parse_args()
    if unknown := [name for name in args.parts if name not in every]:
        parser.error(f"{unknown[0]!r} is not a part. Use any of {list(every)}.")
    if not 0 < args.patience <= 100:
        parser.error(f"--patience {args.patience:g} is not allowed. Use a number above 0, up to 100.")
    if not torch.cuda.is_available():
        parser.error("this needs an NVIDIA GPU, and torch sees none. To see why: python -m fastai_mpt doctor")
    tell(f"# {torch.cuda.get_device_name()}, {os.cpu_count()} CPU threads, torch {torch.__version__}", path)
    is_fine = check({name: every[name] for name in args.parts}, args.patience, path)
    print(f"\nAll of this is in {path}.")
    return not is_fine


if __name__ == "__main__":
    sys.exit(main())
