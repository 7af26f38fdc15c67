"""Record array operations, differentiate them, and lower them to a schedule. docs/tensor.md is the manual."""

from wholeprog.tensor.assigning.assignment import assign
from wholeprog.tensor.calls import call
from wholeprog.tensor.conversion import arange, asarray, ones, zeros
from wholeprog.tensor.elementwise import (
    abs,
    ceil,
    clip,
    cos,
    erf,
    exp,
    floor,
    gelu,
    log,
    maximum,
    minimum,
    relu,
    sigmoid,
    silu,
    sin,
    sqrt,
    tanh,
    where,
)
from wholeprog.tensor.gradients import grad, stop_gradient
from wholeprog.tensor.indexing import put_along_axis, scatter, scatter_add, take, take_along_axis
from wholeprog.tensor.joining import concatenate, pad, stack
from wholeprog.tensor.layers import attention, cross_entropy, layer_norm, log_softmax, softmax
from wholeprog.tensor.names import named
from wholeprog.tensor.products import einsum, matmul
from wholeprog.tensor.reductions import all, any, argmax, argmin, cumsum, max, mean, min, prod, sum, var
from wholeprog.tensor.shapes import broadcast_to, flip, reshape, swapaxes, transpose
from wholeprog.tensor.tape import Tensor
from wholeprog.tensor.training import SGD, Adam, train

__all__ = [
    "SGD",
    "Adam",
    "Tensor",
    "abs",
    "all",
    "any",
    "arange",
    "argmax",
    "argmin",
    "asarray",
    "assign",
    "attention",
    "broadcast_to",
    "call",
    "ceil",
    "clip",
    "concatenate",
    "cos",
    "cross_entropy",
    "cumsum",
    "einsum",
    "erf",
    "exp",
    "flip",
    "floor",
    "gelu",
    "grad",
    "layer_norm",
    "log",
    "log_softmax",
    "matmul",
    "max",
    "maximum",
    "mean",
    "min",
    "minimum",
    "named",
    "ones",
    "pad",
    "prod",
    "put_along_axis",
    "relu",
    "reshape",
    "scatter",
    "scatter_add",
    "sigmoid",
    "silu",
    "sin",
    "softmax",
    "sqrt",
    "stack",
    "stop_gradient",
    "sum",
    "swapaxes",
    "take",
    "take_along_axis",
    "tanh",
    "train",
    "transpose",
    "var",
    "where",
    "zeros",
]
