"Whatever a user does in whatever order, the Learner ends up an ordinary, finite fp32 one"

import warnings
from contextlib import suppress

import torch
from fastai.torch_core import params
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from fastai_mpt import NonFiniteError
from support import At, assert_at_rest, convnet, flat_weights, images, raising, toy

EVENTS = "before_batch after_pred after_loss after_backward before_step after_step after_batch after_epoch".split()
FAULTS = {
    "input": ("before_batch", lambda learn: setattr(learn, "xb", (learn.x * torch.nan,))),
    "overflow": ("before_batch", lambda learn: setattr(learn, "xb", (learn.x * 1e30,))),
    "loss": ("after_loss", lambda learn: setattr(learn, "loss_grad", learn.loss_grad * torch.inf)),
    "gradient": ("after_backward", lambda learn: learn.model[-1].bias.grad.fill_(torch.nan)),
}


class Session(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        warnings.simplefilter("ignore")
        self.learn = toy("cpu", convnet, images(16), splitter=lambda model: [params(model[:3]), params(model[3:])])
        self.learn.dls.new_empty = lambda: None
        self.learn.to_mpt("fp16", init_scale=64).save("m")

    @rule(
        precision=st.sampled_from(["auto", "bf16", "fp16"]),
        masters=st.booleans(),
        policy=st.sampled_from(["fix", "raise"]),
    )
    def change_precision(self, precision, masters, policy):
        self.learn.to_mpt(precision, master_weights=masters, on_nonfinite=policy)

    @rule()
    def to_fp32(self):
        self.learn.to_fp32()

    @rule()
    def fit(self):
        before = flat_weights(self.learn)
        self.learn.fit(1)
        skipped = hasattr(self.learn, "mpt") and all(step.skipped for step in self.learn.mpt.history[-2:])
        assert skipped or not torch.equal(before, flat_weights(self.learn))

    @precondition(lambda self: hasattr(self.learn, "mpt"))
    @rule(fault=st.sampled_from(sorted(FAULTS)), batch=st.sampled_from([0, 1, None]))
    def fault(self, fault, batch):
        with suppress(NonFiniteError):
            self.learn.fit(2, cbs=At(*FAULTS[fault], batch))

    @precondition(lambda self: hasattr(self.learn, "mpt"))
    @rule(event=st.sampled_from(EVENTS), order=st.sampled_from([-20, 20]))
    def interrupt(self, event, order):
        with suppress(KeyboardInterrupt):
            self.learn.fit(1, cbs=At(event, raising(KeyboardInterrupt), 1, order))

    @rule(action=st.sampled_from(["freeze", "unfreeze", "validate", "export"]))
    def call(self, action):
        getattr(self.learn, action)()

    @rule(action=st.sampled_from(["save", "load"]))
    def checkpoint(self, action):
        getattr(self.learn, action)("m")

    @rule()
    def lr_find(self):
        self.learn.lr_find(1e-3, 1e3, num_it=6, show_plot=False, suggest_funcs=None)

    @invariant()
    def at_rest(self):
        assert_at_rest(self.learn)


TestSession = Session.TestCase
TestSession.settings = settings(
    max_examples=25,
    stateful_step_count=10,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
