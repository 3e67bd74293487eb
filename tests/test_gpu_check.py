"What `make gpu-check` makes of its measurements"

import json
import time

import pytest

from benchmarks import gpu_check


def outcomes(fits, steps):
    "The last two cells of each target's row, for these ratios"
    rows = [
        {"part": part, "name": name, "theirs": ratio, "ours": 1}
        for part, names, ratios in (("fits", gpu_check.FITS, fits), ("steps", gpu_check.STEPS, steps))
        for name, ratio in zip(names, ratios, strict=False)
    ]
    return [
        " / ".join(cell.strip() for cell in line.split("|")[3:5]) for line in gpu_check.summary(rows).splitlines()[-3:]
    ]


@pytest.mark.parametrize(
    "fits, steps, expected",
    [
        ([], [], [" / not run"] * 3),
        ([1, 4, 2, 2, 2, 2, 2], [0.9, 0.8, 1], ["1.000 (first-lesson) / met", "2.000 / met", "0.800 (resnet50) / met"]),
        ([0.969] * 7, [0.5] * 3, ["0.969 (first-lesson) / missed", "0.969 / missed", "0.500 (resnet18) / missed"]),
        (
            [8, 0.5],
            [0.9],
            [
                "0.500 (resnet18-ready), from 2 of 7 / missed",
                "2.000, from 2 of 7 / not run in full",
                "0.900 (resnet18), from 1 of 3 / not run in full",
            ],
        ),
    ],
)
def test_each_target_is_given_as_measured_or_as_not_run(fits, steps, expected):
    assert outcomes(fits, steps) == expected


def test_what_a_part_measured_before_its_time_ran_out_is_kept(tmp_path):
    row = json.dumps({"part": "fits", "name": "tabular", "theirs": 3, "ours": 2})
    script = f"import pathlib, sys, time; pathlib.Path(sys.argv[1]).write_text({row!r}); print('begun'); time.sleep(60)"
    (tmp_path / "slow.py").write_text(script)
    start, path = time.perf_counter(), tmp_path / "out.txt"
    assert gpu_check.check({"fits": (2, "slow.py RESULTS")}, 1, path) and time.perf_counter() - start < 30
    assert "begun\nfits: stopped after 2 s" in path.read_text() and "| tabular | 3.0 | 2.0 | 1.50 |" in path.read_text()
    assert not gpu_check.check({"fits": (30, "missing.py")}, 1, path)


def test_the_limits_add_up_to_less_than_ten_minutes():
    assert sum(seconds for seconds, _ in gpu_check.PARTS.values()) < 600
