"""The kernels of these tests, and a reading of an image's bytes as stages of chains."""

from functools import cache
from pathlib import Path

import numpy as np

import wholeprog as wp
from wholeprog.encoding import methods
from wholeprog.qmd.versions import qmd_version

WORDS = 8  # in a row: two blocks of four
SOURCE = Path(__file__).with_name("steps.cu").read_text()


@cache
def kernels(with_variable=False):
    return wp.compile("#define WITH_VARIABLE\n" * with_variable + SOURCE)


def rows(name, count):
    return wp.Buffer(name, np.uint32, (count, WORDS))


def mix(row, other, key=1, **shape):
    """With exact promises."""
    return kernels()["mix"].launch(wp.updates(row), wp.reads(other), key, **{"grid": 2, "block": 4} | shape)


def stages(image):
    """Of a plan with no loop or condition: the chains between each two waits, as lists of ordinals."""
    base, slot = image.layout.qmd_base, qmd_version(image.target).slot
    linked = image.qmd_column("dependent0_enable").tolist()
    following = ((image.qmd_column("dependent0_address").astype(np.int64) - base) // slot).tolist()
    found = [[]]
    for write in methods.writes(image.pushbuffer.cast("I")):
        if write.offset == methods.SEND_PCAS_A.offset:
            chain = [((write.data << 8) - base) // slot]
            while linked[chain[-1]]:
                chain.append(following[chain[-1]])
            found[-1].append(chain)
        elif write.offset in (methods.INVALIDATE_SHADER_CACHES.offset, methods.SEM_EXECUTE.offset):
            found.append([])
    return [stage for stage in found if stage]


def graph(schedule, submissions=None, target="sm_86"):
    return wp.Plan(schedule, submissions).realize(target, dispatch="graph")
