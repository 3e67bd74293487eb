"What the benchmarks share: a new process for each fit, turns, and tables"

import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from statistics import median
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fastai_mpt.core.tensors import map_tensors, tensors_in, upcast

T = TypeVar("T")


def _with_usual_workers(start_method: str, function: Callable[..., T], *args: Any) -> T:
    multiprocessing.set_start_method(start_method, force=True)
    return function(*args)


def in_new_process(function: Callable[..., T], *args: Any) -> T:
    "`function(*args)` in a process that has imported the libraries, and has run none of their kernels"
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or an import that looks for a GPU would spoil it for forks
    methods = multiprocessing.get_all_start_methods()
    context = multiprocessing.get_context("forkserver" if "forkserver" in methods else "spawn")
    context.set_forkserver_preload(["fastai.vision.all", "fastai.tabular.all", "fastai.text.all", "timm", "fastai_mpt"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_with_usual_workers, methods[0], function, *args).result()


def turns(names: Sequence[str], rounds: int) -> Iterator[str]:
    "`names`, `rounds` times over; each goes first in turn"
    for index in range(rounds):
        first = index % len(names)
        yield from (*names[first:], *names[:first])


def ratios(above: Sequence[float], below: Sequence[float]) -> list[float]:
    return [a / b for a, b in zip(above, below, strict=True)]


def spread(values: Sequence[float]) -> str:
    "The median, with the lowest and the highest"
    return f"{median(values):.2f} ({min(values):.2f}-{max(values):.2f})"


def print_row(row: dict[str, str], is_first: bool) -> None:
    "One line of a Markdown table, as soon as it is known"
    if is_first:
        print(f"| {' | '.join(row)} |\n|{'-|' * len(row)}")
    print(f"| {' | '.join(row.values())} |", flush=True)


class ProductsThroughFp32(TorchDispatchMode):
    "Rounds as native bf16 does, and is many times faster than torch's own emulation. Never for timings"

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        is_product = func.overloadpacket.__name__ in ("convolution", "convolution_backward", "mm", "addmm", "bmm")
        if is_product and tensors_in(args)[0].dtype == torch.bfloat16:
            return map_tensors(torch.Tensor.bfloat16, func(*upcast(args), **(kwargs or {})))
        return func(*args, **(kwargs or {}))
