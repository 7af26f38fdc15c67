"""Buffers for what a graph returns, and the way back from their contents to PyTorch's values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import wholeprog.tensor as wt
from wholeprog.dsl.buffers import Buffer
from wholeprog.kernels.dtypes import I64
from wholeprog.pytorch.arrays import as_torch
from wholeprog.pytorch.sizes import Dynamic, Symbols, actual
from wholeprog.tensor.tape import Tensor


class Outputs:
    """A buffer for each result that is computed, and one more for the true shape of each that is padded.

    Attributes:
        buffers: `output0`, `output1` and so on. The shape of `output0` is in `output0_shape`.
        assignments: what `wt.assign` must give them.
    """

    def __init__(
        self, results: Sequence[Any], examples: Sequence[Any], sizes: Symbols, prefix: str = ""
    ) -> None:
        self.buffers: list[Buffer] = []
        self.assignments: dict[Buffer, Tensor] = {}
        self._results: list[tuple[Any, Buffer | None]] = []
        for result, example in zip(results, examples, strict=True):
            if not isinstance(result, Tensor | Dynamic):
                self._results.append((result, None))
                continue
            value, shape = actual(result), None
            buffer = Buffer(f"{prefix}output{len(self.buffers)}", value.dtype, value.shape)
            self.buffers.append(buffer)
            self.assignments[buffer] = value
            if isinstance(example, torch.Tensor) and sizes.varies(example):
                shape = Buffer(f"{buffer.name}_shape", I64, value.ndim)
                lengths: Any = 0
                for axis, size in enumerate(example.shape):
                    lengths = wt.where(
                        wt.arange(value.ndim) == axis, wt.asarray(actual(sizes.value(size)), I64), lengths
                    )
                self.assignments[shape] = lengths
            self._results.append((_Stored(buffer.name, isinstance(result, Dynamic)), shape))

    def read(self, arrays: Any) -> list[Any]:
        """Each result, from a program or from what `wp.run` returned."""
        found = []
        for result, shape in self._results:
            if isinstance(result, _Stored):
                array = np.asarray(arrays[result.name])
                if shape is not None:
                    array = array[tuple(map(slice, np.asarray(arrays[shape.name])))]
                result = array.item() if result.is_number else as_torch(array)
            found.append(result)
        return found


@dataclass(frozen=True)
class _Stored:
    """A result that lies in the buffer of this name."""

    name: str
    is_number: bool
