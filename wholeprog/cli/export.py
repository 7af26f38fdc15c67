"""`wholeprog export`: a program that torch.export saved, to a .wplan file and its weights."""

from __future__ import annotations

import logging
import zipfile
from pathlib import Path
from typing import Annotated, Any

import typer

from wholeprog.cli.output import JsonOption, TargetOption, print_json, visible
from wholeprog.dsl.plan import Plan
from wholeprog.encoding.targets import SM86, find_target
from wholeprog.errors import FileError, PlanError
from wholeprog.files import replacing, user_path


def command(
    source: Annotated[Path, typer.Argument(metavar="MODEL.pt2", help="What torch.export.save wrote.")],
    output: Annotated[Path | None, typer.Option("--output", "-o", help="MODEL.wplan by default.")] = None,
    target: TargetOption = "",
    dispatch: Annotated[str, typer.Option(help="v1, chained or graph.")] = "v1",
    json: JsonOption = False,
) -> None:
    """Turn a PyTorch model into a plan (for sm_86 by default), with its weights in a .safetensors file."""
    source = user_path(source)
    output = user_path(output or source.with_suffix(".wplan"))
    weights = output.with_suffix(".safetensors")
    if len({each.resolve() for each in (source, output, weights)}) < 3:
        raise PlanError(f"the model, the plan {output} and its weights {weights} must be three files; use -o")
    wanted = find_target(target) if target else SM86
    model = _exported(source)
    image = Plan(model.schedule).realize(wanted, dispatch=dispatch)

    from safetensors.numpy import save

    with replacing(weights) as file:  # Neither file is replaced unless both can be written.
        file.write(save(model.weights))
        file.flush()
        image.save(output)

    def described(buffers: Any) -> dict[str, str]:
        return {buffer.name: f"{buffer.dtype}{list(buffer.shape)}" for buffer in buffers}

    ports = {"inputs": described(model.inputs), "outputs": described(model.outputs)}
    if json:
        files = {"file": str(output), "weights": str(weights)}
        print_json(
            {
                **files,
                "target": wanted.name,
                "launches": image.launch_count,
                **ports,
                "scalars": list(model.scalars),
            }
        )
        return
    print(f"{visible(output)}: {image.launch_count:,} launches for {wanted}")
    print(f"{visible(weights)}: {len(model.weights):,} weights in {weights.stat().st_size:,} bytes")
    for role, buffers in ports.items():
        for name, description in buffers.items():
            print(f"  {role[:-1]:6}  {visible(name)}: {description}")
    for name in model.scalars:
        print(f"  scalar  {visible(name)}")


def _exported(source: Path) -> Any:
    with source.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise FileError(f"{source} is not a .pt2 archive; torch.export.save writes one")
        try:
            import torch

            from wholeprog.pytorch import ExportedModel
        except ModuleNotFoundError as error:
            raise PlanError(f"export needs {error.name}: pip install 'wholeprog[pytorch]'") from None
        file.seek(0)
        logging.getLogger("torch.export").setLevel(logging.ERROR)  # It logs a traceback before it raises.
        try:
            program = torch.export.load(file)
        except Exception as error:
            raise FileError(f"{source} is no program that torch.export.load can read: {error}") from error
    return ExportedModel(program, {}, "", standalone=True)
