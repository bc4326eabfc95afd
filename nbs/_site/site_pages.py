"""How a notebook becomes a page of the site. `doc_procs` in pyproject.toml names it, and `make docs` finds it.

nbdev's own processors would drop all of the first cell but its title and summary, and run every notebook's
definitions to show their signatures. These notebooks explain their code, so a page shows it, and nothing is run.
"""

import ast
import re

import yaml
from fastcore.nbio import mk_cell
from nbdev.doclinks import nbpath2html
from nbdev.process import Processor


def relink(text: str) -> str:
    """Links are written for a checkout, where reports/ and data/ lie beside nbs/. In the site they lie inside it."""
    text = re.sub(r"\]\(\.\./((?:\.\./)*(?:reports|data)/)(?![^)]*\.ipynb)", r"](\1", text)
    return text.replace("reports/README.md", "reports/runs.md")


class Page(Processor):
    """Front matter from the first cell, links for the site, and imports folded away."""

    def cell(self, cell) -> None:
        if cell.cell_type == "markdown":
            cell.source = relink(cell.source)
        elif "default_exp" in cell.directives_:
            cell.source = None
        elif "export" in cell.directives_ and isinstance(ast.parse(cell.source).body[-1], ast.Import | ast.ImportFrom):
            cell.source = f'#| code-fold: true\n#| code-summary: "Imports"\n{cell.source}'

    def end(self) -> None:
        first = self.nb.cells[0]
        title, summary, first.source = re.fullmatch(r"# (.+)\n\n((?:>.*\n?)+)((?s:.*))", first.source).groups()
        stage = any("parameters" in cell.get("metadata", {}).get("tags", []) for cell in self.nb.cells)
        matter = {
            "title": f"Stage: {title}" if stage else title,
            "description": " ".join(line.lstrip("> ") for line in summary.splitlines()),
            "output-file": nbpath2html(self.nb.path_).name,
        }
        self.nb.cells.insert(0, mk_cell(f"---\n{yaml.safe_dump(matter)}---\n", "raw"))
