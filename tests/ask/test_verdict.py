from dataclasses import replace

import pytest

from fastai_mpt.ask.advice import Measured, changes, precision_ceiling, verdict
from fastai_mpt.core.hardware import describe_cpu, gpu_named
from fastai_mpt.options import Options
from fastai_mpt.plan import Plan

TIMES = {"loader": 0, "batch transforms": 0, "forward": 0.3, "backward": 0.5, "optimizer": 0.1, "other": 0.1}
STOCK = Measured(Plan(), gpu_named("V100"), TIMES, 0.6, 0.2, 6, 64, samples=1000, workers=2, most_workers=8)


def test_the_ceiling_follows_amdahls_law():
    assert verdict(STOCK)[0] == "arithmetic"
    assert precision_ceiling(STOCK)[0] == pytest.approx(1 / (0.6 / 6 + 0.2 / 2 + 0.2))
    assert precision_ceiling(replace(STOCK, hardware=describe_cpu("an old CPU", ())))[0] == 1


@pytest.mark.parametrize(
    "run, code",
    [
        (STOCK, "learn.to_mpt()"),
        (replace(STOCK, seconds=TIMES | {"loader": 9}), "num_workers = 4"),
        (replace(STOCK, seconds=TIMES | {"batch transforms": 9}, has_warps=True), "AffineCoordTfm"),
        (replace(STOCK, arithmetic=0.01, traffic=0.01), "bs = 256"),
        (replace(STOCK, plan=Plan(precision="bf16", fused=True), options=Options()), "learn.to_mpt()"),
    ],
)
def test_the_best_change_comes_first_and_is_code(run, code):
    advice = changes(run)
    assert code in advice[0].code and len(advice) <= 5
    assert [change.gain for change in advice] == sorted((change.gain for change in advice), reverse=True)
    for change in advice:
        compile(change.code, "advice", "exec")


@pytest.mark.parametrize("options, advised", [(None, True), (Options(), False)])
def test_a_graph_is_advised_unless_to_mpt_has_had_its_chance_to_record_one(options, advised):
    run = replace(STOCK, options=options, arithmetic=0.01, traffic=0.01)
    assert any("CUDA graph" in change.why for change in changes(run)) == advised


def test_a_larger_cache_is_advised_only_for_files_that_did_not_fit():
    run = replace(STOCK, options=Options(), seconds=TIMES | {"loader": 9}, decoding_share=0.5, cached_bytes=10**6)
    assert not any("loader=" in change.code for change in changes(run))
    assert any("loader='2.1 MB'" in change.code for change in changes(replace(run, turned_away=10**6)))
