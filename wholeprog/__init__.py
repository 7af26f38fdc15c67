"""Plan a whole GPU program into four byte tables, and run them with no CUDA runtime."""

from wholeprog.dsl.arguments import struct
from wholeprog.dsl.batches import Submissions, batch
from wholeprog.dsl.buffers import Buffer, View, reads, scratch, temporary, updates, writes
from wholeprog.dsl.launches import indirect
from wholeprog.dsl.module import Kernel, Module, compile, load
from wholeprog.dsl.plan import Plan
from wholeprog.dsl.schedule import Schedule, concurrent, declare, repeat, sequence, when
from wholeprog.dsl.tensor_maps import tensor_map
from wholeprog.dsl.transfers import copy, fill
from wholeprog.encoding.sass import assemble, disassemble
from wholeprog.errors import (
    CompileError,
    DeviceError,
    DeviceFault,
    Error,
    FileError,
    PlanError,
    PlanWarning,
    SassError,
)
from wholeprog.findings import Checks
from wholeprog.image import Image
from wholeprog.plan import Layout
from wholeprog.plan.expressions import Expression, Scalar, maximum, minimum, table
from wholeprog.runtime.arrays import DeviceArray
from wholeprog.runtime.channel import Submission
from wholeprog.runtime.device import Device, open_device, run
from wholeprog.runtime.program import Program

__all__ = [
    "Buffer",
    "Checks",
    "CompileError",
    "Device",
    "DeviceArray",
    "DeviceError",
    "DeviceFault",
    "Error",
    "Expression",
    "FileError",
    "Image",
    "Kernel",
    "Layout",
    "Module",
    "Plan",
    "PlanError",
    "PlanWarning",
    "Program",
    "SassError",
    "Scalar",
    "Schedule",
    "Submission",
    "Submissions",
    "View",
    "assemble",
    "batch",
    "compile",
    "concurrent",
    "copy",
    "declare",
    "disassemble",
    "fill",
    "indirect",
    "load",
    "maximum",
    "minimum",
    "open_device",
    "reads",
    "repeat",
    "run",
    "scratch",
    "sequence",
    "struct",
    "table",
    "temporary",
    "tensor_map",
    "updates",
    "when",
    "writes",
]
