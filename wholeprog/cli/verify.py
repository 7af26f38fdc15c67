"""`wholeprog verify`: static checks of a .wplan file's tables, or of a cubin's code."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from wholeprog.cli.output import JsonOption, print_json, visible
from wholeprog.errors import PlanError
from wholeprog.image.description import SIZE_LIMIT
from wholeprog.image.image import Image
from wholeprog.image.verify import verify_cubin, verify_image
from wholeprog.regions.cubin import read_cubin
from wholeprog.regions.cubin.elf import ELF_MAGIC


def command(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A .wplan file or a cubin.")],
    size_limit: Annotated[int, typer.Option(help="Refuse tables of more bytes than this.")] = SIZE_LIMIT,
    json: JsonOption = False,
) -> None:
    """Check limits, alignment, overlap, addresses and hazards statically. Exits with 1 on any."""
    if _is_cubin(file):
        try:
            cubin = read_cubin(file.read_bytes())
        except PlanError as error:
            raise PlanError(f"{file}: {error}") from error
        problems, checked = verify_cubin(cubin), f"{len(cubin.kernels)} kernels for {cubin.target}"
    else:
        image = Image.load(file, size_limit=size_limit)
        problems = verify_image(image)
        checked = (
            f"{image.launch_count:,} launches of {len(image.description.kernels)} kernels for {image.target}"
        )
    if json:
        print_json({"file": str(file), "ok": not problems, "problems": [asdict(each) for each in problems]})
    else:
        for problem in problems:
            print(visible(problem))
        print(
            f"{visible(file)}: {checked}: {len(problems) or 'no'} problem{'' if len(problems) == 1 else 's'}"
        )
    raise typer.Exit(1 if problems else 0)


def _is_cubin(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return path.suffix.lower() == ".cubin" or file.read(len(ELF_MAGIC)) == ELF_MAGIC
