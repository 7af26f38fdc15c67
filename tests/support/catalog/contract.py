"""Catalog calls and the launches that they make, as JSON, with nothing compiled.

fixtures/catalog/launches-1.jsonl holds what the first release launched. Kernels that it saved serve a later
release only while the same calls go on making the same launches.
"""

from unittest import mock

import numpy as np

import wholeprog as wp
from wholeprog import kernels
from wholeprog.dsl.buffers import Promise
from wholeprog.kernels.variants import THREADS, KernelVariant


def described(value):
    """A view is its buffer's name, its dtype, its shape and its offset in bytes."""
    if isinstance(value, wp.View):
        return {"view": [value.buffer.name, value.dtype.name, list(value.shape), value.offset]}
    if isinstance(value, list | tuple):
        return [described(each) for each in value]
    return value.item() if isinstance(value, np.generic) else value


def rebuilt(value):
    if not isinstance(value, dict):
        return value
    name, dtype, shape, offset = value["view"]
    lead = offset // np.dtype(dtype).itemsize
    return wp.Buffer(name, dtype, lead + int(np.prod(shape)))[lead:].reshape(shape)


def as_argument(value):
    value = value.view if isinstance(value, Promise) else value
    if isinstance(value, wp.View):
        return f"{value.buffer.name}+{value.offset}:{value.nbytes}"
    return value.hex() if isinstance(value, bytes) else described(value)


def launches_of(operation, operands, options):
    """For each launch that a call makes, its kernel, grid, block, shared size and arguments."""
    launches = []

    def note(variant, *arguments, grid, block=THREADS, shared=0):
        launches.append([variant.name, *described([grid, block, shared]), list(map(as_argument, arguments))])
        return wp.declare()

    with mock.patch.object(KernelVariant, "launch", note):
        getattr(kernels, operation)(*operands, **options)
    return launches
