"""The builder examples' code and tables. After a deliberate change: python -m tests.lowering.goldens"""

import re

from examples import sass_matmul, sass_reduction
from tests.support.golden_text import write_golden
from tests.support.toolkit import FIXTURES, MAIN_TARGETS
from wholeprog.regions import write_sass

FOLDER = FIXTURES / "golden" / "examples"
EXAMPLES = {
    "reduction": (sass_reduction.block_sums, lambda: sass_reduction.plan(1000, blocks=3)),
    "matmul": (sass_matmul.matmul, lambda: sass_matmul.plan(70, 9, 20)),
}


def listing(name, target):
    """Without line numbers, which any edit of an example would move."""
    return re.sub(r"(?m)^\s*\.loc .*\n", "", write_sass([EXAMPLES[name][0]().image(target)]))


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for each in MAIN_TARGETS:
        for name, (_, plan) in EXAMPLES.items():
            write_golden(FOLDER / f"{name}.{each}.txt", plan().realize(each))
        (FOLDER / f"reduction.{each}.sass").write_text(listing("reduction", each))
