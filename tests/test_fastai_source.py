"""The functions of fastai's that this package replaces or skips are still the ones that it was written against.

After a failure, read what fastai has changed and follow it. Then add the digest that the message gives.
"""

import ast
import hashlib
from pathlib import Path

import fastai
import pytest

# By file and name, the digests of each form that the function has in the releases that we admit.
KNOWN = {
    "learner.py Learner.__call__": "b69c06d5",
    "learner.py Learner._call_one": "b165458e",
    "learner.py Learner._with_events": "7e6c97bd",
    "learner.py Learner.all_batches": "e212994c",
    "learner.py Learner.one_batch": "91514948",
    "learner.py Learner._do_one_batch": "111b4f95",
    "learner.py Learner._do_grad_opt": "28422cec",
    "learner.py Learner._backward": "f1799cd3",
    "learner.py Learner._step": "7fe18e18",
    "learner.py Learner._split": "f8006cec",
    "learner.py AvgSmoothLoss.accumulate": "67909544",
    "callback/core.py Callback.__call__": "25952e64",
    "callback/fp16.py MixedPrecision": "f27ac31e 4455c2b1",
    "losses.py BaseLoss._contiguous": "530c70b2",
    "torch_core.py to_device": "4f6c4cb3",
    "data/load.py DataLoader.__iter__": "d741e089",
    "vision/core.py load_image": "99796e58",
    "optimizer.py Optimizer.step": "ed061507",
    "optimizer.py Optimizer.zero_grad": "0ebd6796",
    "optimizer.py weight_decay": "b752177f",
    "optimizer.py l2_reg": "4b784b0a",
    "optimizer.py average_grad": "17296869",
    "optimizer.py average_sqr_grad": "40750973",
    "optimizer.py step_stat": "f33b5dc8",
    "optimizer.py adam_step": "cd7fe01e",
    "optimizer.py sgd_step": "062823e0",
    "optimizer.py momentum_step": "fc04c3c3",
}


def digest(root, file, name):
    "Of the function's code, whatever its comments, its layout or the version of Python"
    node = ast.parse((root / file).read_text(encoding="utf-8"))
    for part in name.split("."):
        node = next(child for child in node.body if getattr(child, "name", None) == part)
    body = ast.Module(node.body[bool(ast.get_docstring(node)) :], [])
    fields = ("id", "attr", "arg", "value", "name")
    words = [
        (type(n).__name__, *(v for f in fields if isinstance(v := getattr(n, f, None), (str, int, float))))
        for n in ast.walk(body)
    ]
    return hashlib.sha256(repr(words).encode()).hexdigest()[:8]


@pytest.mark.parametrize("function", KNOWN)
def test_fastais_source_has_not_changed(function):
    assert digest(Path(fastai.__file__).parent, *function.split()) in KNOWN[function].split()


def test_a_digest_ignores_comments_and_notices_code(tmp_path):
    def digest_of(body):
        (tmp_path / "a.py").write_text(f"class A:\n  def f(self):\n    {body}\n")
        return digest(tmp_path, "a.py", "A.f")

    assert digest_of("self.g(1)") == digest_of("'Calls g'; self.g( 1 )  # once")
    assert len({digest_of(body) for body in ("self.g(1)", "self.g(2)", "self.h(1)", "return self.g(1)")}) == 4
