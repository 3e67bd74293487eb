"A stand-in for CUDA graphs on a CPU: the same operations on the same memory, without the Python around them"

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fastai_mpt.speed.graph_capture import CannotReplay


def fixed(value):
    "Tensors that keep today's addresses and shapes, as a graph's do"
    return tree_map_only(torch.Tensor, lambda tensor: tensor.data, value)


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default):
            raise CannotReplay("the model waits for the card")
        inputs = fixed((args, kwargs or {}))
        result = func(*args, **(kwargs or {}))
        if not func.is_view and torch.Tag.inplace_view not in func.tags:
            self.operations.append((func, *inputs, fixed(result), torch.is_grad_enabled()))
        return result

    def replay(self):
        for func, args, kwargs, recorded, grad_mode in self.operations:
            with torch.set_grad_enabled(grad_mode):  # oneDNN's LSTM keeps its workspace only in grad mode
                results = func(*args, **kwargs)
            for old, new in zip(tree_leaves(recorded), tree_leaves(results), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


class TapeRecorder:
    def __init__(self, device):
        self.device, self.generator = device, torch.default_generator

    def warm_up(self, work):
        work()

    def record(self, work):
        with Tape() as tape:
            result = work()
        return tape.replay, result
