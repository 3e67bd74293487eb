"The route that each kind of listener leaves a step, as a table"

import pytest
from fastai.callback.all import Callback, GradientAccumulation, GradientClip, MixUp
from fastai.losses import CrossEntropyLossFlat

from fastai_mpt.plan import MemoryPlan, Plan
from fastai_mpt.step.listeners import listeners_of
from fastai_mpt.step.route import route_for
from support import toy

ANYONE = "syncs_in_recorder keeps_gradients"
BEFORE_STEP = "syncs_before_step fetches_late needs_autograd"
WITHIN_STEP = f"{ANYONE} {BEFORE_STEP} unscales_for_hooks"


def restrictions(listeners, precision="fp16", plan=(), **others):
    route = route_for(listeners, Plan(precision, **{"fused": True} | dict(plan)), **others)
    return {name: cause for name, cause in vars(route).items() if cause}


@pytest.mark.parametrize(
    "place, precision, expected",
    [
        ("before_batch", "fp16", ANYONE),
        ("after_batch", "fp16", f"{ANYONE} fetches_late"),
        ("after_pred", "fp16", f"{WITHIN_STEP} syncs_after_forward loss_is_watched"),
        ("after_pred", "bf16", f"{WITHIN_STEP} syncs_after_forward loss_is_watched"),
        ("after_pred", "fp32", f"{WITHIN_STEP} loss_is_watched"),
        ("after_loss", "fp16", f"{WITHIN_STEP} syncs_after_forward loss_is_watched"),
        ("after_loss", "bf16", f"{WITHIN_STEP} loss_is_watched"),
        ("before_step", "fp16", f"{WITHIN_STEP} rechecks_gradients"),
        ("after_step", "fp16", WITHIN_STEP),
        ("hook", "fp16", WITHIN_STEP),
        ("loop", "fp16", WITHIN_STEP),
        ("gradient hook", "fp16", f"{BEFORE_STEP} unscales_for_hooks searches_scale_first"),
        ("own batch", "fp16", "syncs_after_forward searches_scale_first"),
        ("own backward", "fp16", "backward_cannot_repeat"),
        ("accumulation", "fp16", BEFORE_STEP),
        ("loss", "fp16", "needs_autograd"),
        ("loader", "fp16", "fetches_late"),
    ],
)
def test_each_restriction_names_its_listener(place, precision, expected):
    assert restrictions({place: "someone"}, precision) == dict.fromkeys(expected.split(), "someone")


@pytest.mark.parametrize(
    "arguments, cause, expected",
    [
        ({}, "", ""),
        ({"ranks": 2}, "DDP", f"{BEFORE_STEP} syncs_in_recorder backward_cannot_repeat"),
        ({"has_queue": False}, "the device", BEFORE_STEP),
        ({"plan": {"fused": False}}, "the optimizer", BEFORE_STEP),
        ({"plan": {"memory": MemoryPlan()}}, "memory=", "backward_cannot_repeat"),
        ({"plan": {"compile": True}}, "compile=", "backward_cannot_repeat"),
        ({"training": False}, "fp16", "syncs_after_forward"),
    ],
)
def test_other_causes(arguments, cause, expected):
    assert restrictions({}, **arguments) == dict.fromkeys(expected.split(), cause)


def test_a_hook_keeps_only_predictions_from_running_again():
    assert restrictions({"hook": "someone"}, training=False)["model_is_watched"] == "someone"


def test_fastais_own_callbacks_are_no_listeners_unless_they_accumulate():
    class Logs(Callback):
        def after_batch(self):
            pass

    def listeners(*cbs):
        learn = toy(cbs=list(cbs), loss_func=CrossEntropyLossFlat())
        return listeners_of(learn, [learn.model])

    assert listeners(MixUp(), GradientClip()) == {}
    assert listeners(GradientAccumulation(), Logs()) == {
        "accumulation": "the callback GradientAccumulation",
        "after_batch": "the callback Logs (after_batch)",
    }
