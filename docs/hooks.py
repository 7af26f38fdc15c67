"""Puts the examples into the built manual, so that the pages' links to them work there too."""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

EXAMPLES = Path(__file__).parents[1] / "examples"


def on_files(files: Files, config: MkDocsConfig) -> None:
    for path in filter(Path.is_file, EXAMPLES.iterdir()):
        files.append(File.generated(config, f"examples/{path.name}", abs_src_path=str(path)))


def on_page_markdown(markdown: str, **_: object) -> str:
    return markdown.replace("](../examples/", "](examples/")
