"""The torch.compile back end. PyTorch finds it by entry point, under the name "wholeprog"."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cache, lru_cache, partial
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import default_partition

import wholeprog.tensor as wt
from wholeprog.dsl.buffers import Buffer
from wholeprog.dsl.plan import Plan
from wholeprog.dsl.schedule import declare
from wholeprog.errors import PlanError
from wholeprog.kernels.dtypes import U64
from wholeprog.pytorch.arrays import as_numpy, numpy_dtype
from wholeprog.pytorch.outputs import Outputs
from wholeprog.pytorch.recording import decompositions, record, require_supported
from wholeprog.pytorch.rules.table import Draws
from wholeprog.pytorch.sizes import Symbols
from wholeprog.runtime.device import Device, open_device

_KEPT_SHAPES = 8  # Each set of shapes has its own program, which holds device memory.


@dataclass(frozen=True)
class _Options:
    """What `torch.compile(..., options=)` may say. The default target is the GPU's, or sm_86."""

    target: str | None = None
    device: str = "software"
    check: Any = False


def backend(
    graph_module: Any,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Any:
    """Runs a graph's forward and backward passes as plans. `mode` tunes Inductor, and means nothing here."""
    known = [field.name for field in fields(_Options)]
    if unknown := [name for name in options or {} if name not in known]:
        raise PlanError(f"the back end has no option {unknown[0]!r}; it has {', '.join(known)}")
    compiler = partial(_compiled, _device(_Options(**(options or {}))))
    traced = aot_autograd(fw_compiler=compiler, decompositions=decompositions(), partition_fn=_partitioned)
    return traced(graph_module, example_inputs)


@cache
def _device(options: _Options) -> Device:
    target = options.target or ("sm_86" if options.device == "software" else None)
    return open_device(options.device, target, check=options.check)


def _partitioned(joint: Any, *arguments: Any, **options: Any) -> Any:
    """PyTorch saves attention's log-sum-exp for its backward kernel. Ours needs none, so none is saved."""
    backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    for node in joint.graph.find_nodes(op="call_function", target=backward):
        _, q, *_ = node.args
        node.args = (*node.args[:4], q, q, *node.args[6:])
    return default_partition(joint, *arguments, **options)


def _compiled(device: Device, graph_module: Any, _: Sequence[Any]) -> Callable[[list[Any]], list[Any]]:
    require_supported(graph_module)
    specialized = lru_cache(_KEPT_SHAPES)(partial(_Specialized, device, graph_module))

    def run(arguments: list[Any]) -> list[Any]:
        return specialized(
            tuple(each.shape if isinstance(each, torch.Tensor) else each for each in arguments)
        ).run(arguments)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


class _Specialized:
    """One graph as a loaded program, for inputs of certain shapes and numbers of certain values."""

    def __init__(self, device: Device, graph_module: Any, given: tuple[Any, ...]) -> None:
        self._sizes, self._inputs = Symbols(), dict[int, Buffer]()
        arguments = list(given)
        for place, node in enumerate(graph_module.graph.find_nodes(op="placeholder")):
            example = node.meta.get("val")
            if not isinstance(example, torch.Tensor):
                self._sizes.bind(example, given[place])
            elif node.users:
                self._inputs[place] = Buffer(
                    node.name, numpy_dtype(example.dtype), tuple(given[place]), init=None
                )
                arguments[place] = wt.asarray(self._inputs[place])
        for node, shape in zip(graph_module.graph.find_nodes(op="placeholder"), given, strict=True):
            if isinstance(example := node.meta.get("val"), torch.Tensor):
                for size, length in zip(example.shape, shape, strict=True):
                    self._sizes.bind(size, length)
        self._random_state = Buffer("random state", U64, 2)
        self._draws = Draws(lambda: wt.asarray(self._random_state))
        results = record(graph_module, arguments, self._sizes, self._draws)
        self._examples = [
            getattr(node, "meta", {}).get("val") for node in graph_module.graph.output_node().args[0]
        ]
        self._outputs = Outputs(results, self._examples, self._sizes)
        schedule = declare(*self._inputs.values()) + wt.assign(self._outputs.assignments)
        self._program = device.load(Plan(schedule).realize(device.target))

    def run(self, arguments: list[Any]) -> list[Any]:
        self._program.update(
            {buffer.name: as_numpy(arguments[place]) for place, buffer in self._inputs.items()}
        )
        if self._draws.count:  # From PyTorch's generator, so that torch.manual_seed repeats a run.
            self._program[self._random_state.name] = [int(torch.randint(2**62, ())), 0]
        self._program.run()
        return list(map(self._laid_out, self._outputs.read(self._program), self._examples))

    def _laid_out(self, result: Any, example: Any) -> Any:
        """With the strides that PyTorch traced, since it makes views of results and inputs from them."""
        if not isinstance(result, torch.Tensor) or self._sizes.varies(example):
            return result
        *strides, offset = map(self._sizes.value, (*example.stride(), example.storage_offset()))
        if (tuple(strides), offset) == (result.stride(), 0) or not all(
            isinstance(each, int) for each in (*strides, offset)
        ):
            return result
        positions = torch.tensor(offset)
        for length, stride in zip(result.shape, strides, strict=True):
            positions = positions[..., None] + torch.arange(length) * stride
        storage = result.new_zeros(int(positions.max()) + 1 if result.numel() else offset)
        storage[positions] = result
        return storage.as_strided(result.shape, strides, offset).detach()
