"""Device arrays among other arrays: comparisons, numpy's protocol and DLPack."""

import gc

import ml_dtypes
import numpy as np
import pytest

import wholeprog as wp
from wholeprog.dlpack import capsule_of
from wholeprog.runtime.selftest.ladder import increments


def array_on(device, dtype=np.float32, shape=(2, 3), init=0):
    return device.load(wp.Plan(wp.declare(wp.Buffer("x", dtype, shape, init))).realize("sm_86"))["x"]


@pytest.fixture
def device():
    with wp.open_device("software") as opened:
        yield opened


class OnlyDlpack:
    """A producer that numpy cannot read in any other way."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return capsule_of(self.array, **options)

    def __dlpack_device__(self):
        return 1, 0


def test_a_device_array_compares_iterates_and_converts_by_its_values(device):
    array = array_on(device, init=np.arange(6).reshape(2, 3))
    assert array[0, 0] == 0 and array[1, 2] != 0 and 4 < array[1, 2] <= 5 and not array[0, 0] and array[0, 1]
    assert (array == array.get()).all() and (array.get() == array).all() and (array >= array).all()
    assert [[int(each) for each in row] for row in array] == [[0, 1, 2], [3, 4, 5]] and float(
        array[1, 0]
    ) == 3
    assert 2 in array[0] and 3 not in array[0] and {array: 1}[array] == 1
    with pytest.warns(wp.PlanWarning, match="says nothing of its values"):
        assert array


def test_no_copy_means_the_devices_own_bytes_and_keeps_them_mapped(device):
    program = device.load(wp.Plan(increments(3)).realize("sm_86"))
    program.submit()
    copied, same = np.asarray(program["counter"]), np.asarray(program["counter"], copy=False)
    same += 10
    program.run()
    assert (copied[0], same[0]) == (3, 16)
    with pytest.raises(ValueError, match="copy"):
        np.asarray(program["counter"], np.float32, copy=False)
    address = program["counter"].address
    program.close()
    gc.collect()
    assert device.load(program.image)["counter"].address != address
    device.close()
    assert same[0] == 16


def test_where_the_host_cannot_reach_a_copy_must_be_asked_for(install):
    install()
    with wp.open_device("nvidia") as device:
        array = array_on(device, init=2)
        with pytest.raises(ValueError, match="cannot reach"):
            np.asarray(array, copy=False)
        with pytest.raises(BufferError, match="cannot reach"):
            np.from_dlpack(array)
        assert np.from_dlpack(array, copy=True).sum() == np.asarray(array).sum() == 12


@pytest.mark.parametrize(
    "dtype", [np.float32, np.int8, np.bool_, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]
)
def test_any_producers_array_can_be_assigned(device, dtype):
    values = np.arange(6).reshape(3, 2).astype(dtype).T
    array = array_on(device, dtype, init=values[::-1])
    array.set(OnlyDlpack(values))
    array[1] = OnlyDlpack(values[0])
    assert array.get().dtype == dtype and array.get().tolist() == [values[0].tolist()] * 2


def test_swapping_two_buffers_reads_both_first(device):
    buffers = [wp.Buffer(name, np.int32, 1, init=value) for value, name in enumerate("ab")]
    program = device.load(wp.Plan(wp.declare(*buffers)).realize("sm_86"))
    program.update({"a": program["b"], "b": program["a"]})
    assert (int(program["a"]), int(program["b"])) == (1, 0)
    with pytest.raises(wp.PlanError, match=r"use a string or \.name"):
        program.update({buffers[0]: [1]})


@pytest.mark.long
@pytest.mark.parametrize("name", ["float32", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"])
def test_pytorch_is_the_judge_of_dlpack_both_ways(device, name):
    torch = pytest.importorskip("torch")
    tensor = torch.tensor([[0.5, -3], [1.5, 2], [0, 12]]).to(getattr(torch, name)).T
    array = array_on(device, name)
    array.set(torch.nn.Parameter(tensor))
    assert array.get().astype(float).tolist() == tensor.float().tolist()
    exported = torch.from_dlpack(array)
    array[0, 0] = 4
    assert exported.dtype == tensor.dtype and exported.float().tolist() == [[4, 1.5, 0], [-3, 2, 12]]
    array.set(torch.complex(torch.zeros(2, 3), torch.ones(2, 3)).conj().imag)  # negated only lazily
    assert set(array.get().astype(float).flat) == {-1}
    with pytest.raises(wp.PlanError, match="buffer 'x' is not an array"):
        array.set(torch.empty(2, 3, device="meta"))


def test_asking_a_device_about_itself_does_not_fix_its_target(device):
    assert (device.facts.kind, device.target, repr(device)) == (
        "software",
        "sm_86",
        "<software device (sm_86)>",
    )
    device.synchronize()
    device.load(wp.Plan(increments(1)).realize("sm_121")).run()
    assert device.facts.target == "sm_121"
    with pytest.raises(wp.PlanError, match="the device is sm_121"):
        array_on(device)
