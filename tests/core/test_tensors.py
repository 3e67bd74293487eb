from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
from transformers import BatchEncoding

from fastai_mpt.core.tensors import batch_size, upcast

Pair = namedtuple("Pair", "a b")


@dataclass(frozen=True)
class Box:
    a: torch.Tensor
    b: object


@pytest.mark.parametrize(
    "build, first",
    [
        (lambda t: (t, None, "text"), lambda o: o[0]),
        (lambda t: Pair(t, 3), lambda o: o.a),
        (lambda t: Box(t, None), lambda o: o.a),
        (lambda t: {"a": [t]}, lambda o: o["a"][0]),
        (lambda t: t.max(0), lambda o: o.values),
    ],
)
def test_widen_keeps_the_container_and_the_original(build, first):
    original = build(torch.ones(2, dtype=torch.float16))
    wide = upcast(original)
    assert type(wide) is type(original)
    assert (first(wide).dtype, first(original).dtype) == (torch.float32, torch.float16)


def test_widen_touches_only_16_bit_tensors():
    value = [torch.ones(1, dtype=torch.float64), torch.arange(2)]
    assert upcast(value) is value


def test_batch_size_of_a_hugging_face_batch():
    assert batch_size((BatchEncoding({"input_ids": torch.zeros(5, 3)}),)) == 5
