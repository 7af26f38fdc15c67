"""The generated code: its disk cache, and that it compiles for other CPUs."""

import os
import subprocess
import sys
from itertools import cycle

import pytest

import wholeprog as wp
from tests.support.toolkit import FIXTURES, ROOT
from wholeprog.encoding.targets import SM121
from wholeprog.simulator.engine import scheduler
from wholeprog.simulator.engine.program import DecodedKernel
from wholeprog.simulator.jit import ir
from wholeprog.simulator.jit.chunks import Expectations, write_chunk
from wholeprog.simulator.jit.liveness import StepLiveness
from wholeprog.simulator.jit.native.linker import Compiler, linker, undefined_symbols

SCRIPT = """
from wholeprog.simulator.jit import ir
from wholeprog.simulator.jit.native.linker import entry_point
print(entry_point(ir.Routine("triple", ir.U32, (ir.U32,), lambda value: 3 * value))(14))
"""
C_LIBRARY = {"memcpy", "memset", "memmove"}


def start(cache):
    environment = {**os.environ, "WHOLEPROG_CACHE": str(cache)}
    return subprocess.Popen([sys.executable, "-c", SCRIPT], cwd=ROOT, env=environment, stdout=subprocess.PIPE)


def test_the_cache_survives_two_processes_at_once_and_truncation(tmp_path):
    assert [each.communicate()[0] for each in [start(tmp_path), start(tmp_path)]] == [b"42\n"] * 2
    (entry,) = (tmp_path / "native").iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(whole[: len(whole) // 2])
    assert start(tmp_path).communicate()[0] == b"42\n"
    assert entry.read_bytes() == whole


def test_a_missing_symbol_is_an_error_and_not_a_crash():
    def write(value):
        ir.call_intrinsic("ctpop.i32", ir.U32, value)
        return value

    source = ir.Routine("lacking", ir.U32, (ir.U32,), write).source()
    broken = type(source)(source.name, source.text.replace("llvm.ctpop.i32", "no_such_function"), ())
    with pytest.raises(wp.DeviceError, match="no_such_function"):
        linker().link([broken])


def test_types_must_agree():
    with pytest.raises(TypeError, match="differ in type"):
        ir.Routine("mixed", ir.U32, (ir.U32, ir.S32), lambda first, second: first + second).source()


def sources_of(module, *names):
    """Every handler, one chunk of each kernel, and all that they and the scheduler call."""
    sources = [scheduler.begin.source()]
    for name in names:
        program = DecodedKernel(memoryview(module[name].image("sm_121").code), SM121, instrumented=0)
        steps = program.steps
        guesses = {pc: (0,) * 32 for pc, step in steps.items() if step.handler.moves}
        sources += (
            [write_chunk("sm_121", steps, range(20), StepLiveness(steps), Expectations(guesses))]
            if 20 in steps
            else []
        )
        sources += [step.handler.source for step in steps.values()]
    found = {}
    while sources:
        source = sources.pop()
        found[source.name] = source
        sources += [callee.source() for callee in source.callees if callee.name not in found]
    return found


def check_compiles(sources, *machines):
    """The machines take the sources in turn."""
    for source, compiler in zip(sources.values(), cycle(Compiler(*each) for each in machines)):
        assert undefined_symbols(compiler.compile(source.text)) <= {*sources, *C_LIBRARY}, source.name


ARM = ("aarch64-unknown-linux-gnu", "cortex-x925", "")


def test_a_kernel_and_the_runtime_compile_for_aarch64():
    check_compiles(sources_of(wp.load(FIXTURES / "kernels" / "basics.sm_121.cubin"), "saxpy"), ARM)


@pytest.mark.long
def test_the_corpus_compiles_for_other_cpus():
    from tests import corpus

    sources = {}
    for cubin in corpus.cubins("sm_121").values():
        module = wp.load(cubin)
        sources |= sources_of(module, *module)
    check_compiles(sources, ARM, (ARM[0], "generic", ""), ("x86_64-unknown-linux-gnu", "haswell", ""))
