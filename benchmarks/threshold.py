"Where bf16 begins to pay, for the rule in `choose`: python -m benchmarks.threshold"

from collections import defaultdict
from operator import methodcaller

from benchmarks.common import print_row, ratios, spread, turns
from benchmarks.contenders import Fastai
from benchmarks.workloads import GROUPS
from fastai_mpt.choose import multiplications

ROUNDS, STEPS = 9, 50


def main() -> None:
    for index, workload in enumerate(GROUPS["threshold"]):
        runs = {name: Fastai(workload, methodcaller("to_mpt", name)) for name in ("fp32", "bf16", "auto")}
        for run in runs.values():
            run(STEPS)
        seconds: dict[str, list[float]] = defaultdict(list)
        for name in turns(["fp32", "bf16"], ROUNDS):
            seconds[name].append(runs[name](STEPS))
        model, x, _ = workload.build()
        row = {"workload": workload.name, "multiplications": f"{multiplications(model, (x,)):.0e}"}
        row["bf16 / fp32"] = spread(ratios(seconds["fp32"], seconds["bf16"]))
        print_row(row | {"'auto' takes": runs["auto"].learn.mpt.precision}, index == 0)


if __name__ == "__main__":
    main()
