"When the race takes a CUDA graph, with scripted clocks"

import pytest
import torch
from fastai.layers import Lambda

from fastai_mpt.hardware.device import gpu_named
from support import assert_same, convnet, images, mlp, on, raising, rows, toy

SETTINGS = {"gain": 2}
H100 = gpu_named("H100")


@pytest.mark.parametrize("factor, kernels", [(0.5, ("cuda_graph",)), (0.95, ())])
def test_a_graph_is_chosen_only_if_it_is_clearly_faster_and_is_pinned(clock, card, capsys, factor, kernels):
    # As on a fast card: in Python the types take the same time, and only a replay shows the difference.
    clock.cost = lambda plan: (factor if plan.precision == "bf16" else 0.99) if plan.kernels else 1.0
    raced = on(H100, toy(card, data=rows(128)))
    raced.fit(1)
    assert (raced.mpt.precision, raced.mpt.plan.kernels) == ("bf16" if kernels else "fp32", kernels)
    assert raced.mpt.replays.replayed == 15 * len(kernels)
    pinned = eval("learn." + capsys.readouterr().out.partition("To pin: ")[2], {"learn": toy(card, data=rows(128))})
    pinned.fit(1)
    assert_same(pinned, raced)
    assert pinned.mpt.replays == raced.mpt.replays


def test_the_plan_says_why_a_model_has_no_graph(clock, card):
    learn = on(H100, toy(card, lambda: mlp(Lambda(lambda x: x * SETTINGS["gain"])), rows(128)))
    learn.fit(1)
    assert not learn.mpt.plan.kernels and "uses 'SETTINGS'" in learn.mpt.plan.reasons["kernels"]


@pytest.mark.parametrize("batches, replayed", [(20, 0), (21, 20)])
def test_a_pass_must_be_long_enough_to_repay_the_recording(clock, card, batches, replayed):
    clock.cost, clock.recording = lambda plan: 0.5 if plan.kernels else 1.0, 10.0
    learn = on(H100, toy(card, data=rows(8 * batches)))
    learn.fit(1)
    assert learn.mpt.replays.replayed == replayed
    assert ("pays from 21 batches on, and the pass had 20" in learn.mpt.plan.reasons["kernels"]) == (not replayed)


@pytest.mark.parametrize("replay, rounds", [(0.5, 1), (0.8, 3)])
def test_python_runs_further_rounds_unless_a_graph_leads_clearly(clock, card, replay, rounds):
    clock.cost = lambda plan: replay if plan.kernels else 1.0
    on(H100, toy(card, convnet, images(128))).fit(1)
    assert sum(plan.precision == "fp32" and not plan.kernels for plan in clock.plans) == 1 + rounds  # and a warm-up


def test_a_graph_that_only_beat_a_disturbed_timing_is_not_taken(clock, card):
    clock.cost = lambda plan: 1.0 if any(earlier.kernels for earlier in clock.plans) else 1.3
    learn = on(H100, toy(card, data=rows(128)))
    learn.fit(1)
    assert not learn.mpt.plan.kernels and learn.mpt.plan.reasons["kernels"] == "a CUDA graph was no faster"


def replayed_in_validation(learn, batches, bs=8):
    "The number of replayed batches, and the predictions"
    replays = []
    with learn.model.register_forward_hook(lambda *_: replays.append(learn.mpt.execution.replay)):
        loader = learn.dls.valid.new(list(zip(*rows(bs * batches), strict=True)), bs=bs)
        predictions = learn.get_preds(dl=loader)[0]
    return replays[-1].tally.replayed if replays[-1] else 0, predictions


def test_validation_is_measured_by_itself_once_and_leaves_no_trace(clock, card):
    clock.cost, clock.recording = lambda plan: 0.5 if plan.kernels else 1.0, 4.0
    learn = on(H100, toy(card, data=rows(128)))
    learn.fit(1)
    clock.cost, random = lambda plan: 0.125 if plan.kernels else 0.25, torch.get_rng_state()
    short, predictions = replayed_in_validation(learn, 32)
    rehearsals, after = len(clock.plans), torch.get_rng_state()
    assert (short, replayed_in_validation(learn, 33)[0], len(clock.plans)) == (0, 32, rehearsals)
    torch.set_rng_state(random)
    assert_same(replayed_in_validation(learn, 32)[1], predictions)
    assert_same(torch.get_rng_state(), after)
    learn.fit(1)
    assert learn.mpt.replays.replayed == 15


def test_validation_is_measured_again_after_a_failure_and_for_other_batches(clock, card):
    gains = clock.cost = lambda plan: 0.5 if plan.kernels else 1.0
    learn = on(H100, toy(card, data=rows(128)))
    learn.fit(1)
    clock.cost = raising(torch.OutOfMemoryError())
    replayed_in_validation(learn, 20)
    clock.cost = lambda plan: 1.0
    assert replayed_in_validation(learn, 20)[0] == 0
    clock.cost = gains
    assert [replayed_in_validation(learn, 20, bs)[0] for bs in (8, 2)] == [0, 19]


@pytest.mark.parametrize("training", [True, False])
def test_the_graph_follows_the_length_of_each_pass(clock, card, training):
    clock.cost, clock.recording = lambda plan: 0.5 if plan.kernels else 1.0, 10.0
    learn, outcomes = on(H100, toy(card)), []
    for batches in (4, 20, 20, 30, 20, 21):
        rehearsals = len(clock.plans)
        if training:
            learn.dls = toy(card, data=rows(8 * batches)).dls
            learn.fit(1)
        replayed = learn.mpt.replays.replayed if training else replayed_in_validation(learn, batches)[0]
        outcomes.append((len(clock.plans) > rehearsals, replayed))
    assert outcomes == [(True, 0), (True, 0), (False, 0), (True, 29), (False, 0), (False, 20)]
    learn.save("m")
    assert on(H100, toy(card)).load("m", with_opt=False).mpt.plan.replay_from == 21


def test_a_graph_must_beat_the_best_entrant_in_python(clock, card):
    times = {"bf16": (1.5, 0.75), "fp32": (1.0, 0.875)}
    clock.cost, clock.recording = lambda plan: times[plan.precision][len(plan.kernels)], 12.0
    learn = on(H100, toy(card, data=rows(8 * 22)))
    learn.fit(1)
    assert (learn.mpt.precision, learn.mpt.plan.kernels, learn.mpt.plan.replay_from) == ("fp32", (), 49)


def test_a_graph_that_fails_is_not_called_slow(clock, card):
    clock.cost = lambda plan: raising(torch.OutOfMemoryError())() if plan.kernels else 1.0
    learn = on(H100, toy(card, data=rows(128)))
    learn.fit(1)
    assert learn.mpt.plan.reasons["kernels"] == "no CUDA graph, since its rehearsal failed"


def test_a_graph_that_was_asked_for_is_not_timed(clock, card):
    clock.recording = 1e6
    learn = on(H100, toy(card, data=rows(128)), kernels=["cuda_graph"])
    learn.fit(1)
    assert learn.mpt.replays.replayed == replayed_in_validation(learn, 16)[0] == 15


def test_a_real_recording_is_timed(card):
    learn = toy(card, data=rows(128)).to_mpt("fp32", kernels=["cuda_graph"])
    learn.fit(1)
    assert learn.mpt.replays.recording_seconds > 0


def test_analyses_do_not_time_a_graph_that_the_fit_could_not_use(card, monkeypatch):
    learn = toy(card).to_mpt("bf16", kernels=["cuda_graph"])
    learn.fit(1)
    recorded = []
    monkeypatch.setattr("fastai_mpt.rehearsal.stage.Rehearsal.record", lambda stage, run: recorded.append(run.plan))
    learn.mpt_compare()
    assert "fewer than 16" in learn.mpt.replays.obstacle and not any(plan.kernels for plan in recorded)
