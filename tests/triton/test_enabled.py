"""Triton kernels on CPU tensors, against PyTorch."""

import numpy as np
import pytest

import wholeprog as wp
from tests.support.toolkit import MAIN_TARGETS
from wholeprog.triton import enabled

pytestmark = pytest.mark.long


@pytest.fixture(params=MAIN_TARGETS)
def running(request, triton):
    with enabled(request.param, check=True) as device:
        yield device


@pytest.mark.parametrize(
    ("first", "n", "stride"), [(0, 256, 1), (1, 256, 1), (3, 1, 1), (2, 77, 3), (0, 0, 1)]
)
def test_each_specialisation(running, torch, programs, first, n, stride):
    x, whole = torch.arange(1024.0)[first::stride], torch.ones(300)
    programs.axpy[programs.blocks](x, whole[first:], 0.5, n, stride, BLOCK=128)
    expected = torch.ones(300)
    expected[first : first + n] += 0.5 * x[:n]
    assert torch.equal(whole, expected)


def test_storage_that_is_aligned_only_past_its_start(running, torch, programs):
    memory = torch.arange(520.0).numpy()
    y = torch.from_numpy(memory[1:])[3:]
    assert y.data_ptr() % 16 == 0
    programs.axpy[(1,)](torch.ones(512), y, 1.0, 512, 1, BLOCK=512)
    np.testing.assert_array_equal(memory[4:516], np.arange(5, 517))


def test_every_kind_of_argument(running, torch, programs):
    out = torch.zeros(6, dtype=torch.float64)
    programs.assorted[(1,)](out, (torch.tensor([2], dtype=torch.int8), 3), None, True, 2**40, 0.1, 0.1)
    assert out.tolist() == [5, 1, 5, 2**40, float(np.float16(0.1)), 0.1]


def test_aliases_stay_aliases(running, torch, programs):
    memory, out = np.zeros(8, np.float32), torch.zeros(1)
    programs.write_then_read[(1,)](
        torch.from_numpy(memory)[4:], torch.from_numpy(memory[4:]), out, num_warps=1
    )
    assert (out.item(), memory[4]) == (7, 7)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_autograd_function(running, torch, programs, dtype):
    torch.manual_seed(0)
    x = torch.randn(3, 100).to(getattr(torch, dtype)).requires_grad_()
    dy = torch.randn(3, 100).to(x.dtype)
    ours, theirs = programs.Softmax.apply(x), torch.softmax(x, 1)
    torch.testing.assert_close(ours, theirs)
    gradients = [torch.autograd.grad(y, x, dy)[0] for y in (ours, theirs)]
    torch.testing.assert_close(*gradients, **({"atol": 1e-3, "rtol": 2e-2} if dtype == "bfloat16" else {}))


def test_a_pipelined_matmul_gets_its_shared_memory(running, torch, programs):
    a, b, out = (
        torch.randint(-4, 4, (32, 128)).half(),
        torch.randint(-4, 4, (128, 32)).half(),
        torch.empty(32, 32),
    )
    assert programs.matmul[(1,)](a, b, out, 128, 32).metadata.shared
    assert torch.equal(out, a.float() @ b.float())


@pytest.mark.filterwarnings("ignore:warmup, rep")
@pytest.mark.parametrize("settings", [{}, {"warmup": 5, "rep": 50}])
def test_autotuning_takes_the_quickest_by_the_model(running, torch, programs, settings):
    kernel, out = programs.tuned_sum(reset_to_zero=["out"], **settings), torch.zeros(1)
    kernel[programs.blocks](torch.ones(20_000), out, 20_000)
    assert out.item() == 20_000 and kernel.best_config.kwargs == {"BLOCK": 256}
    times = [each[0] for each in kernel.configs_timings.values()]
    assert times[0] == float("inf") and times[1] > times[2] > 0


def test_descriptors(running, torch, programs):
    from triton.tools.tensor_descriptor import TensorDescriptor

    source, whole = torch.arange(20.0 * 48).reshape(20, 48)[:, :40], torch.zeros(20, 44)
    tiles = [TensorDescriptor.from_tensor(each, [16, 32]) for each in (source, whole[:, :40])]
    programs.doubled_tiles[(2, 2)](*tiles, 16, 32)
    assert torch.equal(whole[:, :40], 2 * source) and not whole[:, 40:].any()


def test_a_descriptor_made_on_the_device_gets_scratch_memory(running, torch, programs):
    x = torch.ones(20, 32)
    programs.doubled_by_own_descriptor[(2,)](x, 20, 32, 16, 32)
    assert (x == 2).all()


def test_a_kernel_that_is_warmed_up_and_launched_by_hand(running, torch, triton, programs):
    x, y = torch.ones(256), torch.zeros(256)
    compiled = programs.axpy.warmup(x, y, 2.0, 256, 1, BLOCK=128, grid=(1,))
    compiled._init_handles()
    facts = triton.runtime.driver.active.utils.get_device_properties(None)
    assert 0 < compiled.n_regs < 64 and facts["multiprocessor_count"] == running.facts.sm_count
    compiled[(2, 1, 1)](x, y, 2.0, 256, 1, 128)
    assert (y == 2).all()


def test_printing_and_asserting(running, torch, programs, capfd):
    programs.talkative[(1,)](torch.tensor([5]), num_warps=1)
    assert "value: 5" in capfd.readouterr().out
    with pytest.raises(wp.DeviceFault, match="not positive"):
        programs.talkative[(1,)](torch.tensor([0]), num_warps=1)


def test_clusters(torch, programs):
    y = torch.zeros(1000)
    with enabled("sm_90", check=True):
        programs.axpy[programs.blocks](torch.ones(1000), y, 2.0, 1000, 1, BLOCK=512, num_ctas=2)
    assert (y == 2).all()


def test_faults_name_the_argument_and_the_line(running, torch, programs):
    y = torch.zeros(100)
    with pytest.raises(wp.DeviceFault) as fault:
        programs.axpy[(1,)](torch.ones(128), y, 1.0, 101, 1, BLOCK=128)
    assert (fault.value.buffer, fault.value.offset) == ("y", 400) and "programs.py:11" in fault.value.source
    assert not y.any()
    with pytest.raises(wp.DeviceFault, match="race"):
        programs.racing[(4,)](y)


def test_triton_is_left_as_it_was(torch, triton, programs):
    before = triton.runtime.driver._active, triton.testing.do_bench
    with pytest.raises(wp.PlanError, match="argument x of axpy must be a CPU tensor"), enabled():
        programs.axpy[(1,)](torch.ones(4, device="meta"), torch.ones(4), 1.0, 4, 1, BLOCK=4)
    assert (triton.runtime.driver._active, triton.testing.do_bench) == before


def test_another_version_is_refused_by_name(triton, monkeypatch):
    monkeypatch.setattr(triton, "__version__", "3.1.0")
    with pytest.raises(wp.PlanError, match=r"Triton 3\.1\.0 is installed.*3\.9"), enabled():
        pass
