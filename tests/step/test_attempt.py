"For each problem, the attempts that follow if it keeps coming"

import pytest

from fastai_mpt.plan import MemoryPlan, Plan
from fastai_mpt.step.attempt import (
    ROUNDS,
    Attempt,
    Disagrees,
    Failed,
    NeedsComparison,
    NotFinite,
    OutOfMemory,
    Where,
    next_attempt,
)
from fastai_mpt.step.faults import Fault

PLAN = Plan("fp16", channels_last=True)
FAULT = Fault("backward", "", "")
TYPES, LAYOUT = RuntimeError("expected Half but found Float"), RuntimeError("view size and stride do not agree")


def described(attempt):
    plan = attempt.plan
    words = [plan.precision, *plan.keep_fp32, "last" * plan.channels_last, "saving" * bool(plan.memory)]
    return " ".join(filter(None, [*words, "compared" * attempt.compare, f"{attempt.scale or ''}"]))


def attempts(problem):
    found, attempt = [], Attempt(PLAN)
    while (attempt := next_attempt(attempt, problem)) and len(found) < 20:
        found.append(described(attempt))
    return found


@pytest.mark.parametrize(
    "problem, expected",
    [
        (NotFinite(FAULT), []),
        (NotFinite(FAULT, may_explain=True), ["fp16 last compared"]),
        (NotFinite(FAULT, FAULT), ["fp32 compared"]),
        (NotFinite(FAULT, FAULT, may_explain=True), ["fp16 last compared", "fp32 compared"]),
        (Failed(TYPES, Where.MODEL, ("a",)), ["fp16 last", "fp16 a last", "fp16", "fp32 last", "fp32"]),
        (Failed(LAYOUT, Where.MODEL, ("a",)), ["fp16 last", "fp16", "fp16 a last", "fp32 last", "fp32"]),
        (Failed(TYPES, Where.BACKWARD), ["fp32 last"]),
        (Failed(LAYOUT, Where.LOSS), ["fp16"]),
        (Failed(ValueError("not a probability"), Where.LOSS), ["fp16 last", "fp32 last"]),
        (Failed(KeyError("label"), Where.LOSS), []),
        (OutOfMemory(None), []),
        (OutOfMemory(None, or_else=Failed(TYPES, Where.MODEL)), ["fp32 last"]),
    ],
)
def test_the_attempts_end(problem, expected):
    assert attempts(problem) == expected


@pytest.mark.parametrize(
    "problem, expected",
    [
        (NeedsComparison(), "fp16 last compared"),
        (NotFinite(FAULT, FAULT, lower_scale=64, may_explain=True), "fp16 last 64"),
        (Disagrees(PLAN.keeping({"a": ""})), "fp16 a last compared"),
        (OutOfMemory(PLAN.having("memory", MemoryPlan(), "forced", "")), "fp16 last saving"),
    ],
)
def test_a_problem_that_names_its_remedy_gets_it(problem, expected):
    assert attempts(problem)[0] == expected


def test_layers_that_go_wrong_one_after_another_end_in_fp32():
    assert attempts(Disagrees(PLAN))[ROUNDS - 1 : ROUNDS + 1] == ["fp16 last compared", "fp32 compared"]
