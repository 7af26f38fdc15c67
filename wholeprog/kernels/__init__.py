"""The kernel catalog: functions that take buffers and return schedules. docs/catalog.md is its manual."""

from wholeprog.kernels.families.attention import attention
from wholeprog.kernels.families.attention_gradient import attention_gradient
from wholeprog.kernels.families.block_scaled import block_scaled_matmul
from wholeprog.kernels.families.convolution import (
    convolution,
    convolution_input_gradient,
    convolution_weight_gradient,
)
from wholeprog.kernels.families.einsum import einsum
from wholeprog.kernels.families.elementwise import (
    add,
    bias_activation,
    fill,
    geglu,
    gelu,
    multiply,
    outer,
    reglu,
    relu,
    silu,
    swiglu,
)
from wholeprog.kernels.families.filter import filter_greater, filter_nonzero
from wholeprog.kernels.families.grid import uniform_grid
from wholeprog.kernels.families.histogram import histogram
from wholeprog.kernels.families.images import blur, resize, stencil
from wholeprog.kernels.families.indexing import gather, scatter, scatter_add
from wholeprog.kernels.families.linalg import cholesky, cholesky_solve, inverse, solve
from wholeprog.kernels.families.matmul import batched_matmul, matmul
from wholeprog.kernels.families.matvec import matvec, vecmat
from wholeprog.kernels.families.pooling import (
    average_pool,
    average_pool_gradient,
    max_pool,
    max_pool_gradient,
    resample,
    resample_gradient,
)
from wholeprog.kernels.families.random import philox, squares, threefry
from wholeprog.kernels.families.reduce import amax, amin, dot, sum
from wholeprog.kernels.families.rows import layer_norm, log_softmax, residual_rms_norm, rms_norm, softmax
from wholeprog.kernels.families.sample import sample
from wholeprog.kernels.families.scan import prefix_sum
from wholeprog.kernels.families.sort import argsort, sort, sort_pairs, top_k
from wholeprog.kernels.families.sparse import segment_sum, spmm_csr, spmv_coo, spmv_csr, spmv_ell, spmv_sell
from wholeprog.kernels.families.transpose import copy, transpose
from wholeprog.kernels.registry import candidates, entries, explain, select
from wholeprog.kernels.saved import load_compiled, save_compiled
from wholeprog.kernels.selection import Entry
from wholeprog.kernels.strided import Strided
from wholeprog.kernels.tuning import TuningTable, Winner

__all__ = [
    "Entry",
    "Strided",
    "TuningTable",
    "Winner",
    "add",
    "amax",
    "amin",
    "argsort",
    "attention",
    "attention_gradient",
    "average_pool",
    "average_pool_gradient",
    "batched_matmul",
    "bias_activation",
    "block_scaled_matmul",
    "blur",
    "candidates",
    "cholesky",
    "cholesky_solve",
    "convolution",
    "convolution_input_gradient",
    "convolution_weight_gradient",
    "copy",
    "dot",
    "einsum",
    "entries",
    "explain",
    "fill",
    "filter_greater",
    "filter_nonzero",
    "gather",
    "geglu",
    "gelu",
    "histogram",
    "inverse",
    "layer_norm",
    "load_compiled",
    "log_softmax",
    "matmul",
    "matvec",
    "max_pool",
    "max_pool_gradient",
    "multiply",
    "outer",
    "philox",
    "prefix_sum",
    "reglu",
    "relu",
    "resample",
    "resample_gradient",
    "residual_rms_norm",
    "resize",
    "rms_norm",
    "sample",
    "save_compiled",
    "scatter",
    "scatter_add",
    "segment_sum",
    "select",
    "silu",
    "softmax",
    "solve",
    "sort",
    "sort_pairs",
    "spmm_csr",
    "spmv_coo",
    "spmv_csr",
    "spmv_ell",
    "spmv_sell",
    "squares",
    "stencil",
    "sum",
    "swiglu",
    "threefry",
    "top_k",
    "transpose",
    "uniform_grid",
    "vecmat",
]
