"""The steps that `--full` adds to the ladder."""

from __future__ import annotations

import time
from functools import partial

import numpy as np

from wholeprog.dsl.buffers import Buffer
from wholeprog.dsl.plan import Plan
from wholeprog.errors import DeviceFault, Error
from wholeprog.realize.protocol import DISPATCHES
from wholeprog.runtime.device import Device
from wholeprog.runtime.selftest import ladder
from wholeprog.runtime.selftest.step import KERNEL_SECONDS, LadderStep, Measurements
from wholeprog.selftest import comparisons, kernel_times, launch_times
from wholeprog.selftest.probes import FAMILIES
from wholeprog.selftest.report import Session


def fault_and_recovery(device: Device) -> Measurements:
    """A misaligned store must be named as a fault, and the device must work afterwards."""
    target = Buffer("target", np.uint32, 2)
    store = ladder.kernels()["store"].launch(target, grid=1, block=1)
    with device.load(Plan(store).realize(device.target)) as program:
        program.run(timeout=KERNEL_SECONDS)
        program.write_parameter(0, device.target.bank0.parameters, np.uint64(program["target"].address + 1))
        started = time.perf_counter()
        try:
            program.run(timeout=ladder.SEMAPHORE_SECONDS)
        except DeviceFault as fault:
            seconds = time.perf_counter() - started
            if fault.kind == "timeout":
                raise
        else:
            raise Error("a misaligned store did not fault")
    ladder.one_store(device)
    return {"milliseconds to name the fault and replace the channel": seconds * 1e3}


def further_steps(session: Session, index: int) -> list[LadderStep]:
    """`index` is the GPU's, for the peers. A peer's step follows ours, and reads what that measured."""
    launches, kernels = launch_times.LaunchTimes(index), kernel_times.KernelTimes(session, index)
    return [
        *(
            LadderStep(f"compare {name}", partial(comparisons.compare_family, session, name))
            for name in FAMILIES
        ),
        LadderStep("compare the catalog", partial(comparisons.compare_catalog, session)),
        *(LadderStep(f"time launches ({each})", partial(launches.ours, each)) for each in DISPATCHES),
        LadderStep("time launches (CUDA Graphs)", launches.beside_cuda_graphs),
        *(LadderStep(f"time {name}", partial(kernels.ours, name)) for name in kernel_times.WORKLOADS),
        LadderStep("time kernels (PyTorch)", kernels.beside_pytorch),
        LadderStep(
            "fault and recovery", fault_and_recovery
        ),  # last, since it writes an Xid to the kernel's log
    ]
