"When the race takes a CUDA graph, with scripted clocks"

import pytest
from fastai.layers import Lambda

from fastai_mpt.core.hardware import gpu_named
from support import assert_same, mlp, on, pinned, replays, rows, toy

SETTINGS = {"gain": 2}
H100 = gpu_named("H100")


@pytest.mark.parametrize("factor, kernels", [(0.5, ("cuda_graph",)), (0.95, ())])
def test_a_graph_is_chosen_only_if_it_is_clearly_faster_and_is_pinned(clock, card, capsys, factor, kernels):
    # As on a fast card: in Python the types take the same time, and only a replay shows the difference.
    clock.cost = lambda plan: (factor if plan.precision == "bf16" else 0.99) if plan.kernels else 1.0
    raced = on(H100, toy(card, data=rows(400)))
    raced.fit(3)
    assert (raced.mpt.precision, raced.mpt.plan.kernels) == ("bf16", kernels)
    assert replays(raced).replayed == 49 * len(kernels)
    again = pinned(capsys.readouterr().out, toy(card, data=rows(400)))
    again.fit(1)
    assert replays(again) == replays(raced)


def test_a_graph_that_does_not_gain_in_one_type_is_still_tried_in_the_other(clock, card):
    times = {"bf16": (1.5, 1.5), "fp32": (1.0, 0.5)}
    clock.cost = lambda plan: times[plan.precision][len(plan.kernels)]
    learn = on(H100, toy(card, data=rows(400)))
    learn.fit(4)
    assert (learn.mpt.precision, learn.mpt.plan.kernels) == ("fp32", ("cuda_graph",))


def test_the_plan_says_why_a_model_has_no_graph(clock, card):
    learn = on(H100, toy(card, lambda: mlp(Lambda(lambda x: x * SETTINGS["gain"])), rows(800)))
    learn.fit(1)
    assert not learn.mpt.plan.kernels and "uses 'SETTINGS'" in learn.mpt.plan.reasons["kernels"]


def replayed_in_validation(learn, batches):
    tallies, lever = [], learn.mpt.speedups.graph
    with learn.model.register_forward_hook(lambda *_: tallies.append(lever.tally)):
        learn.get_preds(dl=learn.dls.valid.new(list(zip(*rows(8 * batches), strict=True))))
    return tallies[-1].replayed


def test_the_graph_follows_the_length_of_each_epoch(clock, card):
    clock.cost, clock.setup = lambda plan: (0.5 if plan.kernels else 1.0) * (1 + (plan.precision == "fp32")), 11.5
    learn, outcomes = on(H100, toy(card)), []
    for batches, epochs in ((20, 5), (20, 5), (30, 4), (20, 1), (21, 1)):
        learn.dls = toy(card, data=rows(8 * batches)).dls
        learn.fit(epochs)
        outcomes.append((learn.mpt.plan.kernels, replays(learn).replayed))
    graph = ("cuda_graph",)
    assert outcomes == [((), 0), ((), 0), (graph, 29), (graph, 0), (graph, 20)]
    assert [replayed_in_validation(learn, batches) for batches in (83, 84)] == [0, 83]
    learn.save("m")
    assert on(H100, toy(card)).load("m", with_opt=False).mpt.plan.replay_from == 21


def test_a_graph_that_was_asked_for_is_not_timed(clock, card):
    clock.setup = 1e6
    learn = on(H100, toy(card, data=rows(128)), kernels=["cuda_graph"])
    learn.fit(1)
    assert replays(learn).replayed == replayed_in_validation(learn, 16) == 15


def test_a_trial_changes_no_result(clock, card):
    clock.cost = lambda plan: (1.2 if plan.kernels else 1.0) * (1 + (plan.precision == "fp32"))
    tried, untried = (on(gpu_named("GTX 1660"), toy(card, data=rows(800)), kernels=k) for k in ("auto", []))
    tried.fit(1), untried.fit(1)
    assert_same(tried, untried, 1e-6)
    assert sum(bool(plan.kernels) for plan in clock.plans) == 4 and not tried.mpt.plan.kernels


def test_analyses_do_not_time_a_graph_that_the_fit_could_not_use(card, monkeypatch):
    learn = toy(card).to_mpt("bf16", kernels=["cuda_graph"])
    learn.fit(1)
    recorded = []
    monkeypatch.setattr("fastai_mpt.speed.graph.Recording", lambda *args: recorded.append(args))
    learn.mpt_compare()
    assert "fewer than 16" in replays(learn).obstacle and not recorded
