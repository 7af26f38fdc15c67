"""Every entry against numpy or SciPy."""

import re

import numpy as np
import pytest

import wholeprog as wp
from tests.support.catalog import verify_entry
from tests.support.catalog.cases import CASES, SHAPES, case_for, usual_case, usual_dtype
from tests.support.toolkit import MAIN_TARGETS
from wholeprog import kernels

ENTRIES = kernels.entries()
EVERY_DTYPE = [
    pytest.param(entry, dtype, id=f"{entry.operation}-{entry.name}-{dtype}")
    for entry in ENTRIES
    for dtype in entry.dtypes
]
# The quick suite keeps to few dtypes, since each is another compilation. These share the sort's prefix sum.
QUICK_DTYPES = {"prefix_sum": np.int32}


def shapes_for(entry, dtype):
    verdicts = ((shape, kernels.explain(entry.operation, dtype, shape)) for shape in SHAPES[entry.operation])
    return [shape for shape, verdict in verdicts if not verdict[entry.name].startswith("refused")]


def test_every_operation_has_a_case_and_a_function():
    assert set(CASES) == {entry.operation for entry in ENTRIES} <= set(kernels.__all__)


# Each compilation costs most of a second, so the quick suite runs these on one target, and the long suite on
# both.
ON_ONE_TARGET = re.compile("gradient|pool|resample|convolution|sample|cholesky_solve|block_scaled")
QUICK = [(name, target) for name in CASES for target in MAIN_TARGETS if not ON_ONE_TARGET.search(name)]
QUICK += [(name, "sm_86") for name in CASES if ON_ONE_TARGET.search(name)] + [
    ("block_scaled_matmul", "sm_121")
]


@pytest.mark.parametrize(("operation", "device"), QUICK, indirect=["device"])
def test_the_selected_entry(operation, device):
    dtype, shape = np.dtype(QUICK_DTYPES.get(operation, usual_dtype(operation))), SHAPES[operation][0]
    verify_entry(kernels.select(operation, dtype, shape), dtype, case_for(operation, dtype, shape), device)


@pytest.mark.parametrize("operation", ["matmul", "attention"])
def test_tensor_cores(operation, device):
    dtype, shape = np.dtype(np.float16), SHAPES[operation][0]
    entry = kernels.select(operation, dtype, shape)
    assert entry.name.startswith("tensor")
    verify_entry(entry, dtype, case_for(operation, dtype, shape), device)


@pytest.mark.long
@pytest.mark.parametrize(("entry", "dtype"), EVERY_DTYPE)
def test_every_size(entry, dtype, device, subtests):
    """Options change from shape to shape, and the first shape is also run on misaligned views."""
    shapes = shapes_for(entry, dtype)
    assert len(shapes) >= 4
    runs = [(shape, 0) for shape in shapes] + [(shapes[0], 1)]
    for flavour, (shape, shift) in enumerate(runs):
        with subtests.test(shape=shape, shift=shift, flavour=flavour):
            verify_entry(entry, dtype, case_for(entry.operation, dtype, shape, flavour), device, shift)


@pytest.mark.long
@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: f"{entry.operation}-{entry.name}")
def test_every_option(entry, device):
    dtype = np.dtype(np.float32) if np.dtype(np.float32) in entry.dtypes else entry.dtypes[0]
    for flavour in range(1, 9):
        verify_entry(
            entry, dtype, case_for(entry.operation, dtype, shapes_for(entry, dtype)[0], flavour), device
        )


@pytest.mark.long
@pytest.mark.parametrize(
    ("operation", "dtype", "shape"),
    [
        ("prefix_sum", np.int32, (2**20, 1, 1)),
        ("prefix_sum", np.float32, (2**20, 1, 1)),
        ("prefix_sum", np.float64, (3 * 2**20 + 1, 1, 1)),
        ("sort", np.uint32, (2**20, 1)),
        ("sort_pairs", np.float32, (2**20, 1)),
        ("argsort", np.int32, (2**20 + 1, 1)),
        ("filter_greater", np.float32, (2**20,)),
    ],
)
def test_a_million_elements(operation, dtype, shape, device):
    case_for(operation, dtype, shape).verify(getattr(kernels, operation), device)


@pytest.mark.long
@pytest.mark.parametrize("target", MAIN_TARGETS)
@pytest.mark.parametrize("operation", CASES)
def test_no_variant_spills(operation, target):
    for entry in kernels.entries(operation):
        for variant in (variant for dtype in entry.dtypes for variant in entry.variants(dtype)):
            assert variant.kernel.image(target).stack == 0, variant.name


@pytest.mark.long
@pytest.mark.parametrize("target", ["sm_89", "sm_90", "sm_120"])
def test_other_targets(target):
    with wp.open_device("software", target) as device:
        for operation in CASES:
            usual_case(operation).verify(getattr(kernels, operation), device)


# These count into shared bins, or place keys by their digits, so the data decides which banks meet.
PLACED_BY_DATA = {"shared_bins", "radix", "sample", "top_k", "uniform_grid"}
PLACED_BY_DATA |= {f"{operation} block" for operation in ("sort", "argsort", "sort_pairs")}
# By operation, entry and element size.
KNOWN_CONFLICTS = {("prefix_sum", "lookback", 8), ("prefix_sum", "transposed", 8)} | {
    (operation, "block", 2)
    for operation in ("softmax", "log_softmax", "layer_norm", "rms_norm", "residual_rms_norm")
}


def bank_conflicts(entry, dtype, shape, flavour, device):
    case = case_for(entry.operation, dtype, shape, flavour)
    counters = case.counters(getattr(kernels, entry.operation), device, using=entry.name)
    return sum(launch.bank_conflicts for launch in counters)


@pytest.mark.parametrize(
    ("operation", "dtype"),
    [("matmul", "f4"), ("matmul", "f2"), ("attention", "f4"), ("convolution", "f4"), ("cholesky", "f4")],
)
def test_the_selected_entry_has_no_bank_conflicts(operation, dtype):
    shape = SHAPES[operation][0]
    with wp.open_device("software", "sm_86") as device:
        assert bank_conflicts(kernels.select(operation, dtype, shape), dtype, shape, 0, device) == 0
        assert bank_conflicts(kernels.entries("histogram")[0], "f4", SHAPES["histogram"][0], 0, device) > 0


@pytest.mark.long
@pytest.mark.parametrize(
    ("entry", "dtype"),
    [each for each in EVERY_DTYPE if each.values[1].kind not in "iu" or each.values[1].itemsize == 1],
)
def test_no_bank_conflicts(entry, dtype, request):
    if {entry.name, entry.operation, f"{entry.operation} {entry.name}"} & PLACED_BY_DATA:
        pytest.skip("the data decides")
    if (entry.operation, entry.name, dtype.itemsize) in KNOWN_CONFLICTS:
        request.applymarker(
            pytest.mark.xfail(reason="the manual lists it", raises=AssertionError, strict=True)
        )
    with wp.open_device("software", "sm_86") as device:
        for flavour, shape in enumerate(shapes_for(entry, dtype)):
            assert bank_conflicts(entry, dtype, shape, flavour, device) == 0, shape
