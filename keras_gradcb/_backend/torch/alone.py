"""Lets one of several PyTorch processes run a step alone. The others may not be waiting for it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import torch
import torch.distributed as distributed

from keras_gradcb._backend.torch.ops import OPS
from keras_gradcb._keras import patches
from keras_gradcb._keras.table import patched_names


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Answers this thread's collectives as if every process held the same batch."""
    if OPS.processes()[1] == 1:
        yield
        return
    # On an accelerator the backward pass would run in another thread, and it may hold collectives.
    with patches.intercept(_handlers()), torch.autograd.set_multithreading_enabled(False):
        yield


def _handlers() -> patches.Handlers:
    group = distributed.ProcessGroup
    names = patched_names("torch.distributed.ProcessGroup")
    answers = {
        **dict.fromkeys(names, _refuse),
        **dict.fromkeys(["allreduce", "allreduce_coalesced"], _reduce),
        **dict.fromkeys(["allgather", "_allgather_base", "all_gather_single"], _gather),
        **dict.fromkeys(["barrier", "broadcast"], lambda *_, **__: _Done()),
    }
    handlers = {(group, name): answer for name, answer in answers.items() if name in names}
    return {**handlers, (torch.nn.parallel.DistributedDataParallel, "forward"): _unwrapped}


class _Done:
    def wait(self, *args: Any, **kwargs: Any) -> bool:
        return True


def _unwrapped(original: Callable, wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    return wrapper.module(*args, **kwargs)


@torch.no_grad()
def _reduce(original: Callable, group: Any, tensors: Any, options: Any = None) -> _Done:
    if options is None or getattr(options, "reduceOp", options) == distributed.ReduceOp.SUM:
        for tensor in keras.tree.flatten(tensors):
            tensor.mul_(group.size())
    return _Done()


@torch.no_grad()
def _gather(original: Callable, group: Any, outputs: Any, inputs: Any, *_: Any) -> _Done:
    (share,) = keras.tree.flatten(inputs)
    for output in keras.tree.flatten(outputs):
        output.view(-1, share.numel()).copy_(share.reshape(-1))
    return _Done()


def _refuse(*args: Any, **kwargs: Any) -> None:
    raise RuntimeError(
        "The step sends data between processes in a way that one process cannot stand in for. "
        "Only all-reduce, all-gather, broadcast and barrier are allowed in a dry run."
    )
