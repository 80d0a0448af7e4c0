"""Run notebooks, and write each as a page of the manual with its output and figures.

python -m benchmarks.gallery notebooks/*.py
"""

import contextlib
import io
import sys
import warnings
from pathlib import Path

import jupytext
import matplotlib
from matplotlib import pyplot

import pgjax

GALLERY = Path(__file__).parent.parent / "docs" / "gallery"


def write(notebook: Path) -> None:
    blocks, names, count = [], {}, 0
    for cell in jupytext.read(notebook).cells:
        if cell.cell_type != "code":
            blocks.append(cell.source)
            continue
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(cell.source, notebook.name, "exec"), names)
        blocks.append(f"```python\n{cell.source}\n```")
        blocks += [f"```text\n{text}\n```" for text in [printed.getvalue().rstrip()] if text]
        for number in pyplot.get_fignums():
            name = f"{notebook.stem}-{(count := count + 1)}.png"
            pyplot.figure(number).savefig(GALLERY / name, dpi=90)
            blocks.append(f"![Figure {count}]({name})")
        pyplot.close("all")
    (GALLERY / f"{notebook.stem}.md").write_text("\n\n".join(blocks) + "\n", encoding="utf-8")


if __name__ == "__main__":
    matplotlib.use("agg")
    warnings.simplefilter("error", pgjax.MixingWarning)
    GALLERY.mkdir(exist_ok=True)
    for path in sys.argv[1:]:
        write(Path(path))
