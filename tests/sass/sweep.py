"""Compiles PTX's forms, and counts the words that do not decode or run: `python -m tests.sass.sweep`."""

import argparse
import re
import subprocess
import tempfile
from bisect import bisect_left
from collections import Counter, defaultdict
from itertools import product
from pathlib import Path

import numpy as np

from tests.sass.ptx_forms import FAMILIES
from tests.sass.survey import packed_cubins
from tests.support.nvdisasm import code_sections, squeezed, vendor_texts
from tests.support.toolkit import MAIN_TARGETS, tool
from wholeprog import PlanError
from wholeprog.cache import cache_key, cached
from wholeprog.encoding.sass import decode, encode, format_instruction, parse_instruction
from wholeprog.encoding.sass.codec import code_of, words_of
from wholeprog.encoding.targets import find_target
from wholeprog.simulator.jit.handlers import handler_for
from wholeprog.simulator.opcodes.emitter import Unsupported

ARCHITECTURES = {"sm_86": "sm_86", "sm_90": "sm_90a", "sm_120": "sm_120a", "sm_121": "sm_121a"}
MODIFIER_BITS = (1 << 33) - 1  # 72 to 104
HEADER = ".version 9.4\n.target {}\n.address_size 64\n"
WIDTHS = {"c": 8, "h": 16, "r": 32, "l": 64, "q": 128, "p": 1}
TYPE = re.compile(r"\.(?:pred|(?:[usbf]|bf|tf)(\d+)|u?e(\d)m(\d))(?:x(\d))?(?=[. ])")
OPERAND = re.compile(r"([$=])([a-z])(?:\*(\d))?")


def instances(patterns):
    found = {}
    for line in filter(None, patterns.splitlines()):
        parts = re.split(r"<(.*?)>", line)
        choices = [part.split("|") if at % 2 else [part] for at, part in enumerate(parts)]
        found |= dict.fromkeys(map("".join, product(*choices)))
    return list(found)


def type_bits(match):
    bits, exponent, fraction, count = match.groups()
    if exponent:
        bits = 4 if (exponent, fraction) == ("2", "1") else 8
    return int(bits) * int(count or 1) if bits else 1


def kernel(name, text, uniform):
    """One line of PTX, which loads the operands, from the parameters if `uniform`, and stores the results."""
    loads, stores = [], []

    def register(is_result, bits):
        number = len(loads)
        name, place, kind = f"v{number}", 16 * number, f"b{bits}" if bits > 1 else "pred"
        source = f"param.{{}} {{}}, [given+{place}]" if uniform else f"global.{{}} {{}}, [own+{place}]"
        if bits == 1:
            load = f"ld.{source.format('b32', 't')}; setp.ne.u32 {name}, t, 0;"
            store = f"selp.u32 t, 1, 0, {name}; st.global.b32 [own+{place}], t;"
        else:
            load, store = f"ld.{source.format(kind, name)};", f"st.global.{kind} [own+{place}], {name};"
        loads.append(f".reg .{kind} {name}; {load * (not is_result)}")
        stores.append(store * is_result)
        return name

    def with_operands(statement):
        types = [type_bits(each) for each in TYPE.finditer(statement)] or [32]
        vector = re.search(r"\.[vx]([1248])\.", statement)
        last = 32 if "matrix" in statement else types[-1]
        widths = WIDTHS | {"x": last, "v": last, "y": types[0], "w": 2 * last}

        def operand(match):
            sign, letter, count = match.groups()
            count = vector and vector[1] if letter == "v" else count
            names = ", ".join(register(sign == "=", widths[letter]) for _ in range(int(count or 1)))
            return f"{{{names}}}" if count else names

        return OPERAND.sub(operand, statement)

    body = ";".join(map(with_operands, text.split(";")))
    return (
        f".visible .entry {name}(.param .u64 data, .param .align 16 .b8 given[512]) .maxnreg 64 {{ "
        ".reg .b64 own; .reg .b32 t; ld.param.u64 own, [data]; mov.u32 t, %tid.x; "
        f"mad.wide.u32 own, t, 512, own; {' '.join(loads)} {body}; {' '.join(stores)} ret; }}"
    )


def ptxas(lines, architecture):
    """The cubin, or else None and the positions of the lines that it names."""
    header = HEADER.format(architecture)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.ptx").write_text(header + "\n".join(lines) + "\n")
        command = [tool("ptxas"), "-arch", architecture, "k.ptx", "-o", "k.cubin"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        numbers = re.findall(r"line (\d+); (?:error|fatal)", done.stderr)
        wrong = {int(number) - 1 - header.count("\n") for number in numbers}
        return None if done.returncode else Path(folder, "k.cubin").read_bytes(), wrong


def first_crash(lines, architecture):
    """ptxas dies without a word on a few forms."""
    return bisect_left(
        range(len(lines)), True, key=lambda at: ptxas(lines[: at + 1], architecture)[0] is None
    )


def compile_legal(lines, architecture):
    """The cubin of those one-line kernels that ptxas takes."""

    def build():
        kept = lines
        while True:
            cubin, wrong = ptxas(kept, architecture)
            if cubin:
                return cubin
            wrong = wrong or {first_crash(kept, architecture)}
            kept = [line for at, line in enumerate(kept) if at not in wrong]

    return cached("sweep", cache_key(str(tool("ptxas").stat().st_size), architecture, *lines), build)


def cubin_of(family, target):
    """Two kernels for each form that the target has: with operands that differ by thread, and that do not."""
    texts = enumerate(instances(FAMILIES[family]))
    lines = [kernel(f"k{at}_{uniform}", text, uniform) for at, text in texts for uniform in (0, 1)]
    return compile_legal(lines, ARCHITECTURES[target])


def compiled_forms(family, target):
    """The code of each form, by its text."""
    texts, forms = instances(FAMILIES[family]), defaultdict(bytes)
    for name, code in code_sections(cubin_of(family, target)).items():
        if number := re.fullmatch(r"k(\d+)_[01]", name):
            forms[texts[int(number[1])]] += code
    return forms


def verdict(word, theirs, target, offset):
    """What is wrong with a word, if anything."""
    try:
        instruction = decode(word, target, offset)
    except PlanError:
        return "does not decode"
    ours = format_instruction(instruction, target, vendor=True, offset=offset)
    parsed = parse_instruction(format_instruction(instruction, target, offset=offset), target)
    if squeezed(ours) != squeezed(theirs) or encode(parsed, target, offset) != word:
        return "is misread"
    try:
        handler_for(instruction, find_target(target).isa)
    except Unsupported:
        return "does not run"
    return None


def failures(sources, target):
    """Of some named code: the count of words, and by verdict and opcode those that fail, with an example."""
    counts, origins = Counter(), {}
    for name, code in sources.items():
        counts.update(words := words_of(code))
        origins |= dict.fromkeys(words, name)
    failed = defaultdict(list)
    for at, (word, theirs) in enumerate(zip(counts, vendor_texts(code_of(counts), target), strict=True)):
        if wrong := verdict(word, theirs, target, 16 * at):
            opcode = re.match(r"(?:@\S+ )?(\w+)", theirs)[1]
            failed[wrong, opcode] += [f"{word:#034x} {theirs}   from {origins[word]}"] * counts[word]
    return counts.total(), dict(failed)


def library_forms(path, target):
    """How many words a library has, and one for each opcode and set of modifier bits."""
    count, chosen = 0, {}
    for entry in packed_cubins(path.read_bytes(), target):
        code = b"".join(code_sections(entry.unpack()).values())
        low, high = np.frombuffer(code, "<u8").reshape(-1, 2).T
        kinds, places = np.unique((low & 0xFFF) | (((high >> 8) & MODIFIER_BITS) << 12), return_index=True)
        chosen |= {
            kind: code[16 * at : 16 * at + 16] for kind, at in zip(kinds.tolist(), places, strict=True)
        }
        count += len(low)
    return count, {path.name: b"".join(chosen.values())}


def report(failed, most):
    for (wrong, opcode), examples in sorted(failed.items()):
        print(f"  {len(examples):5} {opcode} {wrong}")
        for example in list({each.partition("from")[2]: each for each in examples}.values())[:most]:
            print(f"          {example}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(FAMILIES))
    parser.add_argument("--target", action="append", choices=list(ARCHITECTURES))
    parser.add_argument("--library", type=Path, help="sweep this shared library's cubins in place of PTX")
    parser.add_argument("--examples", type=int, default=1, help="how many to show of each opcode")
    given = parser.parse_args()
    for target in given.target or MAIN_TARGETS:
        if given.library:
            words, forms = library_forms(given.library, target)
            print(f"{target} {given.library.name}: {words:,} words", flush=True)
            report(failures(forms, target)[1], given.examples)
        for family in () if given.library else given.families:
            forms = compiled_forms(family, target)
            words, failed = failures(forms, target)
            print(f"{target} {family}: {len(forms):,} forms, {words:,} words", flush=True)
            report(failed, given.examples)


if __name__ == "__main__":
    main()
