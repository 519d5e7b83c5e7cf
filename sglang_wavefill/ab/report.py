"""Writes an A/B's files: versioned JSON, and one HTML page that needs nothing else."""

import base64
import io
import json
from pathlib import Path

import jinja2

from . import text
from .chart import draw
from .results import Results
from .summary import Summary, summarise

JSON_NAME, HTML_NAME = "results.json", "report.html"


def as_json(results: Results) -> str:
    """Return the results as JSON, with a summary for other programs that we never read back."""
    record = results.model_dump(mode="json")
    return json.dumps(record | {"summary": summarise(results).model_dump(mode="json")}) + "\n"


def save_json(results: Results, path: Path) -> None:
    draft = path.with_name(f".{path.name}")
    draft.write_text(as_json(results), encoding="utf-8")
    draft.replace(path)  # A rename leaves the file whole, however we are stopped.


def save_html(results: Results, summary: Summary, path: Path) -> None:
    chart = io.BytesIO()
    draw(results, summary).savefig(chart, format="svg", metadata={"Date": None})
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True,
        undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True,
    )  # fmt: skip
    page = templates.get_template("report.html.jinja").render(
        results=results,
        summary=summary,
        text=text,
        chart=base64.b64encode(chart.getvalue()).decode(),
    )
    path.write_text(page, encoding="utf-8")
