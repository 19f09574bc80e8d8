"""Run every vignette and write its page: python vignettes/render.py [names]."""

import argparse
import os
from concurrent.futures import ProcessPoolExecutor
from itertools import repeat
from pathlib import Path

import jupytext
from nbclient import NotebookClient
from nbconvert import MarkdownExporter
from traitlets.config import Config

HERE = Path(__file__).parent


def render_vignette(script, output_directory):
    print(script.name, flush=True)
    notebook = jupytext.read(script, fmt="py:percent")
    NotebookClient(notebook, kernel_name="python3").execute()
    for cell in notebook.cells:
        if cell.cell_type == "code":
            # Warnings repeat what the summaries say, and results print their axes.
            cell.outputs = [
                output
                for output in cell.outputs
                if output.get("name") == "stdout"
                or "image/png" in output.get("data", {})
            ]
    config = Config()
    config.ExtractOutputPreprocessor.output_filename_template = (
        f"figures/{script.stem}_{{cell_index}}{{extension}}"
    )
    page, resources = MarkdownExporter(config=config).from_notebook_node(notebook)
    (output_directory / "figures").mkdir(parents=True, exist_ok=True)
    for old in output_directory.glob(f"figures/{script.stem}_*.png"):
        old.unlink()
    for name, image in resources["outputs"].items():
        (output_directory / name).write_bytes(image)
    footer = f"\n---\nThis page is the output of [`{script.name}`]({script.name}).\n"
    (output_directory / f"{script.stem}.md").write_text(page + footer, encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="by default, all of them")
    parser.add_argument("--into", type=Path, default=HERE, help="the output directory")
    arguments = parser.parse_args()
    os.environ.pop("MPLBACKEND", None)  # the kernel's own backend captures the figures
    scripts = [HERE / f"{name}.py" for name in arguments.names]
    scripts = scripts or sorted(set(HERE.glob("*.py")) - {Path(__file__)})
    with ProcessPoolExecutor() as pool:
        list(pool.map(render_vignette, scripts, repeat(arguments.into)))
