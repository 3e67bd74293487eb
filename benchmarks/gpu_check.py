"Everything that we need from a card, in one file and ten minutes: python -m benchmarks.gpu_check"

import argparse
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import torch

QUICK = "--rounds 3 --seconds 0.5"
PARTS = {  # the most useful first, each with its seconds and its arguments for Python
    "doctor": (40, "-m fastai_mpt doctor"),
    "full": (90, f"-m benchmarks.speed full {QUICK} --ways eager graphs"),
    "fits": (100, "-m benchmarks.fits resnet50 --rounds 1"),
    "fp16": (50, f"-m benchmarks.speed resnet50-full {QUICK} --ways eager graphs --precision fp16"),
    "memory": (60, "-m benchmarks.memory resnet50 --precision fp16"),
    "tests": (130, "-m pytest -q -n 4 -m cuda --tb=short"),
    "compiled": (120, f"-m benchmarks.speed resnet50 mlp {QUICK}"),
}


def run_part(arguments: str, seconds: float, path: Path) -> str:
    "Add what Python prints with `arguments` to the file at `path`, and say how it ended"
    with path.open("a", encoding="utf-8") as file:
        environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1"}
        child = psutil.Popen(
            [sys.executable, *arguments.split()], stdout=file, stderr=subprocess.STDOUT, env=environment
        )
        try:
            return "failed" if child.wait(seconds) else "passed"
        except psutil.TimeoutExpired:
            for process in (*child.children(recursive=True), child):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            return f"stopped after {seconds:g} s"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=f"any of {list(PARTS)}")
    parser.add_argument("--patience", type=float, default=1, help="a factor for each part's time limit")
    args, path, outcomes = parser.parse_args(), Path("gpu-check.txt"), {}
    if unknown := [name for name in args.parts if name not in PARTS]:
        parser.error(f"{unknown[0]!r} is not a part. Use any of {list(PARTS)}.")
    if not torch.cuda.is_available():
        parser.error("this needs an NVIDIA card, and torch sees none. To see why: python -m fastai_mpt doctor")
    path.touch()  # added to, so that parts can be run one by one
    for name in args.parts:
        print(f"\n## {name}", flush=True)
        with path.open("a", encoding="utf-8") as file:
            file.write(f"\n## {name}\n")
        start = path.stat().st_size
        outcomes[name] = run_part(PARTS[name][1], args.patience * PARTS[name][0], path)
        with path.open("a", encoding="utf-8") as file:
            file.write(f"{name}: {outcomes[name]}\n")
        print(path.read_bytes()[start:].decode(errors="replace"), end="", flush=True)
    print(f"\nAll of this is in {path}.")
    return "failed" in outcomes.values()


if __name__ == "__main__":
    sys.exit(main())
