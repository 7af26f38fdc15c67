"""`export`: a module, or a program that torch.export made, as a schedule and its weights."""

from __future__ import annotations

import copy
import re
import warnings
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

import wholeprog.tensor as wt
from wholeprog.dsl.buffers import Buffer, View
from wholeprog.dsl.schedule import Schedule, declare
from wholeprog.errors import PlanError
from wholeprog.kernels.dtypes import I32, U64
from wholeprog.plan.expressions import Scalar
from wholeprog.pytorch.arguments import Arguments, DimNames, dim_names, sizes_of
from wholeprog.pytorch.arrays import as_numpy, numpy_dtype
from wholeprog.pytorch.outputs import Outputs
from wholeprog.pytorch.recording import decompositions, record, require_supported
from wholeprog.pytorch.rules.table import Draws
from wholeprog.pytorch.sizes import SYMBOLIC, Symbols, actual
from wholeprog.tensor.dtypes import kind_of
from wholeprog.tensor.tape import Tensor

_MUTATIONS = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION, OutputKind.USER_INPUT_MUTATION)


def export(
    module: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    *,
    prefix: str = "",
) -> ExportedModel:
    """A PyTorch model as a schedule. The arguments are those of `torch.export.export`.

    Args:
        module: a `torch.nn.Module`, or an `ExportedProgram`, which needs no further argument.
        dynamic_shapes: each `Dim` needs a `max`, and becomes a scalar of its name.
        prefix: goes before the name of every buffer and scalar, so that two models can share a plan.
    """
    args = tuple(args) if isinstance(args, list | tuple) else () if args is None else (args,)
    if isinstance(module, ExportedProgram):
        return ExportedModel(module, {}, prefix)
    if not isinstance(module, torch.nn.Module):
        raise PlanError(f"export takes a torch.nn.Module or an ExportedProgram, not {module!r:.60}")
    try:
        program = torch.export.export(module, args, dict(kwargs or {}), dynamic_shapes=dynamic_shapes)
    except Exception as error:
        raise PlanError(f"torch.export cannot trace {type(module).__name__}: {error}") from error
    return ExportedModel(program, dim_names(module, args, dict(kwargs or {}), dynamic_shapes), prefix)


def _failure_to_decompose(error: Exception) -> str:
    """PyTorch's first line is the cause. Where it knows the operator, it names that much further down."""
    lines = str(error).splitlines() or [""]
    operators = re.findall(r"While executing .*?target=torch\.ops\.([\w.]+)", str(error))
    return (
        f"PyTorch cannot decompose {operators[0] if operators else 'the model'} into core operators: "
        f"{type(error).__name__}: {lines[0]:.200}"
    )


class ExportedModel:
    """A model's forward pass, recorded for the device. `export` makes one.

    Attributes:
        inputs: a buffer for each tensor that `forward` takes, by its argument's name. It starts as zeros.
        outputs: a buffer for each tensor that it returns: `output0`, `output1` and so on.
        weights: the arrays that the other buffers must be given before a run, by name. They share the
            module's memory. Tied weights are there once, under their first name.
        buffers: those buffers, by name.
        parameters: those among them that training changes.
        scalars: the dynamic sizes, by name.
    """

    def __init__(self, program: Any, dims: DimNames, prefix: str, standalone: bool = False) -> None:
        """The inputs of a `standalone` model must be set before a run. Earlier steps may write others."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # PyTorch warns of its own use of pytrees.
            program = _with_gradients_stopped(program)
            try:
                self._program = program.run_decompositions(decompositions())
            except Exception as error:
                raise PlanError(_failure_to_decompose(error)) from error
        self._graph, signature = self._program.graph_module, self._program.graph_signature
        require_supported(self._graph)
        self._placeholders = dict(
            zip(self._graph.graph.find_nodes(op="placeholder"), signature.input_specs, strict=True)
        )
        given = [node for node, spec in self._placeholders.items() if spec.kind == InputKind.USER_INPUT]
        self._arguments = Arguments(self._program, given)
        self._prefix, self._taken = prefix, {f"{prefix}output{n}" for n in range(len(signature.output_specs))}
        self.weights: dict[str, NDArray[Any]] = {}
        self.buffers: dict[str, Buffer] = {}
        self.parameters: dict[str, Buffer] = {}
        self.scalars: dict[str, Scalar] = {}

        self._symbols: dict[Any, Scalar] = {}
        sizes = self._declare_scalars(dims)
        inputs = {
            node: Buffer(
                self._unique(name),
                numpy_dtype(example.dtype),
                sizes.shape(example),
                init=None if standalone else 0,
            )
            for node, name in self._arguments.names.items()
            if isinstance(example := node.meta["val"], torch.Tensor)
        }
        self.inputs = list(inputs.values())
        self._stored = dict(self._declare_weights())
        results, self._updates = self._recorded(
            {node: wt.asarray(each) for node, each in inputs.items()}, sizes
        )
        returned = zip(self._graph.graph.output_node().args[0], signature.output_specs, strict=True)
        examples = [
            getattr(node, "meta", {}).get("val") for node, spec in returned if spec.kind not in _MUTATIONS
        ]
        self._outputs = Outputs(results, examples, sizes, prefix)
        self.outputs = self._outputs.buffers

    @cached_property
    def schedule(self) -> Schedule:
        """One forward pass, from `inputs` to `outputs`. It also makes `forward`'s updates in place."""
        computed = wt.assign({**self._outputs.assignments, **self._updates})
        return declare(*self.inputs, *self.buffers.values()) + computed

    def record(self, *args: Any, **kwargs: Any) -> tuple[Any, dict[View, Tensor]]:
        """The forward pass on the tape, where it fuses with other work and can be differentiated.

        It takes tensors or views in the place of `forward`'s. They fix each dynamic size.

        Returns:
            What `forward` returns, and the updates that it makes in place, for `wt.assign` or `wt.train`.
        """
        given, sizes = self._arguments.matched(args, kwargs, wt.asarray)
        for node, tensor in given.items():
            dtype = numpy_dtype(node.meta["val"].dtype)
            if kind_of(tensor.dtype) != kind_of(dtype):
                raise PlanError(
                    f"the argument {self._arguments.names[node]} is {tensor.dtype}; the model takes {dtype}"
                )
            given[node] = tensor.astype(dtype)
        results, updates = self._recorded(given, sizes)
        return pytree.tree_unflatten(list(map(actual, results)), self._program.call_spec.out_spec), updates

    def feed(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """The inputs and scalars for a run on `forward`'s arguments. Dynamic axes are padded."""
        given, sizes = self._arguments.matched(
            args, kwargs, lambda x: as_numpy(x) if isinstance(x, torch.Tensor) else np.asarray(x)
        )
        values: dict[str, Any] = {
            scalar.name: sizes.fixed[symbol] for symbol, scalar in self._symbols.items()
        }
        for buffer, array in zip(self.inputs, given.values(), strict=True):
            spare = [(0, most - length) for most, length in zip(buffer.shape, array.shape, strict=True)]
            values[buffer.name] = array if array.shape == buffer.shape else np.pad(array, spare)
        return values

    def results(self, arrays: Any) -> Any:
        """What `forward` would return, with no padding, from a program or from what `wp.run` returned."""
        return pytree.tree_unflatten(self._outputs.read(arrays), self._program.call_spec.out_spec)

    def _unique(self, name: str) -> str:
        name = self._prefix + name
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def _declare_scalars(self, dims: DimNames) -> Symbols:
        sizes = Symbols(dict(self._program.range_constraints))
        for position, (node, name) in enumerate(self._arguments.names.items()):
            for axis, size in enumerate(sizes_of(example := node.meta["val"])):
                for symbol in sizes.unknown(size):
                    default = f"{name}_size{axis}" if isinstance(example, torch.Tensor) else name
                    scalar = Scalar(
                        self._unique(dims.get((position, axis), default)), I32, **sizes.limits(symbol)
                    )
                    self._symbols[symbol] = self.scalars[scalar.name] = scalar
                    sizes.bind(size, wt.asarray(scalar))
        return sizes

    def _declare_weights(self) -> Iterator[tuple[Any, Buffer]]:
        stored = {**self._program.constants, **self._program.state_dict}
        by_memory: dict[Any, Buffer] = {}
        used = {
            _memory_of(stored[spec.target])
            for node, spec in self._placeholders.items()
            if node.users and spec.target in stored
        }
        changed = {spec.target for spec in self._program.graph_signature.output_specs}
        for node, spec in self._placeholders.items():
            if spec.target not in stored or not (
                _memory_of(tensor := stored[spec.target]) in used or spec.target in changed
            ):
                continue
            if tensor.is_meta:
                raise PlanError(f"the weight {spec.target} is on the meta device, and so has no values")
            if (buffer := by_memory.get(_memory_of(tensor))) is None:
                buffer = by_memory[_memory_of(tensor)] = self._declare(spec.target, as_numpy(tensor))
            if spec.kind == InputKind.PARAMETER and tensor.requires_grad:
                self.parameters[buffer.name] = buffer
            yield node, buffer

    def _declare(self, name: str, array: NDArray[Any]) -> Buffer:
        buffer = Buffer(self._unique(name), array.dtype, array.shape, init=None)
        self.weights[buffer.name], self.buffers[buffer.name] = array, buffer
        return buffer

    @cached_property
    def _random_state(self) -> Buffer:
        """The seed, and how many random operations have run."""
        return self._declare("random_state", np.array([torch.initial_seed(), 0], U64))

    def _recorded(self, inputs: Mapping[Any, Tensor], sizes: Symbols) -> tuple[list[Any], dict[View, Tensor]]:
        tensors = {node: wt.asarray(buffer) for node, buffer in self._stored.items()} | dict(inputs)
        draws = Draws(lambda: wt.asarray(self._random_state))
        values = record(
            self._graph, [tensors.get(node, _constant(node)) for node in self._placeholders], sizes, draws
        )
        targets = {spec.target or node.name: tensors.get(node) for node, spec in self._placeholders.items()}
        results, updates = [], {}
        for value, spec in zip(values, self._program.graph_signature.output_specs, strict=True):
            if spec.kind not in _MUTATIONS:
                results.append(value)
            elif (target := targets[spec.target]) is not None and target._view is not None:
                updates[target._view] = value.astype(target.dtype)
            else:
                raise PlanError(f"forward changes {spec.target} in place, so that must be a buffer or a view")
        if draws.count:
            updates[self._random_state] = self._random_state + wt.arange(2, dtype=U64) * draws.count
        return results, updates


def _constant(node: Any) -> Any:
    """An argument that is no tensor has its example's value, unless it is dynamic and so has a symbol."""
    return None if isinstance(node.meta.get("val"), (torch.Tensor, *SYMBOLIC)) else node.meta.get("val")


def _memory_of(tensor: Any) -> Any:
    return (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()) if tensor.numel() else id(tensor)


def _with_gradients_stopped(program: Any) -> Any:
    """Decomposing forgets which parts ran under torch.no_grad, so their results are first detached."""
    switch = torch.ops.higher_order.wrap_with_set_grad_enabled
    if not program.graph.find_nodes(op="call_function", target=switch):
        return program
    program = copy.copy(program)
    program._graph_module = graph_module = copy.deepcopy(program.graph_module)
    for region in graph_module.graph.find_nodes(op="call_function", target=switch):
        for result in () if region.args[0] else list(region.users):
            if isinstance(result.meta.get("val"), torch.Tensor):
                with graph_module.graph.inserting_after(result):
                    detached = graph_module.graph.call_function(torch.ops.aten.detach.default, (result,))
                detached.meta = dict(result.meta)
                result.replace_all_uses_with(
                    detached, lambda user, own=detached: user is not own and user.op != "output"
                )
    graph_module.recompile()
    return program
