"""PyTorch's tensors and dtypes as numpy's, and back."""

from __future__ import annotations

from typing import Any

import torch
from numpy.typing import NDArray

from wholeprog.dtypes import DType
from wholeprog.errors import PlanError
from wholeprog.tensor.dtypes import TENSOR_DTYPES

DTYPES: dict[Any, DType] = {getattr(torch, dtype.name): dtype for dtype in TENSOR_DTYPES}


def numpy_dtype(dtype: Any) -> DType:
    if dtype not in DTYPES:
        raise PlanError(f"a tensor cannot be {dtype}")
    return DTYPES[dtype]


def as_numpy(tensor: Any) -> NDArray[Any]:
    """A contiguous CPU tensor shares its memory with the array. It goes as bytes, for bfloat16's sake."""
    flat = tensor.detach().cpu().resolve_neg().contiguous().reshape(-1)
    raw: NDArray[Any] = flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()
    return raw.view(numpy_dtype(tensor.dtype)).reshape(tuple(tensor.shape))


def as_torch(array: NDArray[Any]) -> Any:
    """A copy."""
    tensor = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name))
    as_numpy(tensor)[...] = array
    return tensor
