"One of the two processes of test_ranks.py"

import gc
import os
import sys
import time
from unittest import mock

import torch
from fastai.distributed import DistributedDL

from fastai_mpt.core.hardware import describe_cpu
from support import PATCHES, At, convnet, described_as, images, mlp, overflowing, rows, snapshot, toy, watch_dtypes

RANK = int(os.environ["RANK"])


def broadcast_on_the_cpu(self, values, rank):
    values = torch.tensor(values)
    torch.distributed.broadcast(values, rank)
    return values.tolist()


def run(learn, *callbacks, watch=True):
    seen = watch_dtypes(learn.model[0]) if watch else set()
    pickled, gather = set(), torch.distributed.all_gather_object

    def noting(*args, **kwargs):
        pickled.add((vars(learn).get("epoch"), learn.training, vars(learn).get("iter")))
        return gather(*args, **kwargs)

    with learn.distrib_ctx(sync_bn=False, cpu=True), mock.patch("torch.distributed.all_gather_object", noting):
        learn.fit(2, cbs=list(callbacks))
    meter, weights = learn.throughput_meter, {name: p.detach() for name, p in learn.model.named_parameters()}
    return {
        "weights": weights,
        "finite": all(tensor.isfinite().all() for tensor in snapshot(learn).values()),
        "dtypes": seen,
        "pickled": pickled,
        "plan": learn.mpt.plan.to_dict(),
        "history": [tuple(step) for step in learn.mpt.history],
        "speed": meter.samples_per_second,
        "own speed": meter.samples / sum(meter.seconds.values()),
    }


def on_rank_1(event, action):
    return At(event, action if RANK == 1 else lambda learn: None)


class Tight(torch.nn.Module):
    "Runs out of memory on one rank, in the second epoch"

    calls = 0

    def forward(self, x):
        Tight.calls += 1
        if RANK == 1 and Tight.calls > 6 and len(x) > 4 and self.training:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return x


def main():
    DistributedDL._broadcast = broadcast_on_the_cpu
    results = {}
    for precision, masters in (("bf16", False), ("fp16", True)):
        scale = {"init_scale": 64} if precision == "fp16" else {}
        learn = toy("cpu", convnet, images(64)).to_mpt(precision, master_weights=masters, **scale)
        results[precision] = run(
            learn, on_rank_1("before_batch", lambda learn: setattr(learn, "xb", (learn.x * torch.nan,)))
        )
    gradient = on_rank_1("after_backward", lambda learn: learn.model.module[0].weight.grad.fill_(torch.inf))
    results["gradient"] = run(toy("cpu", convnet, images(64)).to_mpt("fp16", init_scale=64), gradient)
    results["overflow"] = run(toy("cpu", overflowing, bs=4).to_mpt("fp16", init_scale=64))
    learn = toy("cpu", convnet, images(64)).to_mpt()
    described_as(describe_cpu(f"CPU {RANK}", {"amx_bf16"} if RANK == 0 else ()))
    results["auto"] = run(learn, At("after_batch", lambda learn: time.sleep(0.02), None))
    PATCHES.undo()
    learn = toy("cpu", lambda: mlp(Tight()), rows(64)).to_mpt()
    results["memory"] = run(learn, watch=False)
    results["scale"] = run(toy("cpu", convnet, images(64)).to_mpt("fp16", init_scale=2.0**24))
    torch.save(results, f"{sys.argv[1]}/{RANK}.pt")
    gc.collect()  # a DDP model that outlives its group can abort the process as Python ends
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
