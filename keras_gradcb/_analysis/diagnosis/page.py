"""Writes a diagnosis as HTML that needs no script and no other file."""

import base64
import io
import shutil
from collections.abc import Sequence
from html import escape

from keras_gradcb._analysis.diagnosis.graph import layer_graph
from keras_gradcb._analysis.diagnosis.plot import flow_figure
from keras_gradcb._analysis.diagnosis.records import COLORS, Finding, LayerRecord, faults

# Every selector starts with the class, so that a notebook around the fragment keeps its look.
_STYLE = """
.gradcb {font: 15px/1.45 system-ui, sans-serif; color: #1c2529; background: white;
  max-width: 960px; margin: auto; padding: 8px 16px; overflow-wrap: anywhere}
.gradcb h2 {font-size: 1.3em} .gradcb h3 {font-size: 1.05em; margin: 1.4em 0 .5em}
.gradcb .finding {border-left: 5px solid; background: #f5f7f8; padding: 8px 14px; margin: 10px 0}
.gradcb .finding p {margin: 4px 0}
.gradcb .scroll {max-height: 960px; overflow: auto; border: 1px solid #dde3e6}
.gradcb img {display: block; margin: auto; max-width: 100%}
.gradcb table {border-collapse: collapse; width: 100%; font-size: 13px}
.gradcb th {position: sticky; top: 0; background: #eceff1; overflow-wrap: normal}
.gradcb th, .gradcb td {padding: 3px 8px; text-align: right; border-bottom: 1px solid #eceff1}
.gradcb td:nth-child(n+2) {white-space: nowrap}
.gradcb th:nth-child(-n+3), .gradcb td:nth-child(-n+3) {text-align: left}
.gradcb tr.problem {background: #ffd6d6} .gradcb tr.warning {background: #fff0d1}
"""

_COLUMNS = (
    ("Layer", "name", "{}"),
    ("Type", "type", "{}"),
    ("Activation", "activation", "{}"),
    ("Output RMS", "output_rms", "{:.2g}"),
    ("Gradient at output", "gradient_norm", "{:.1e}"),
    ("Gradient of weights", "weight_gradient_norm", "{:.1e}"),
    ("Dead", "dead", "{:.0%}"),
    ("Saturated", "saturated", "{:.0%}"),
    ("Memory", "memory", "{:.1e}"),
)


def document(title: str, body: str) -> str:
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(title)}</title></head>\n<body>{body}</body></html>\n"
    )


def fragment(headline: str, layers: Sequence[LayerRecord], findings: Sequence[Finding]) -> str:
    parts = [
        f"<style>{_STYLE}</style><h2>{escape(headline)}</h2>",
        *map(_finding, findings),
        _plot(layers, findings),
        f"<h3>Layer graph</h3>{_graph(layers, findings)}",
        f"<h3>Measurements</h3>{_table(layers, findings)}",
    ]
    return '<div class="gradcb">' + "\n".join(parts) + "</div>"


def _finding(finding: Finding) -> str:
    color = COLORS[finding.severity]
    return (
        f'<div class="finding" style="border-color: {color}">'
        f'<b style="color: {color}">{finding.severity.capitalize()}: {escape(finding.title)}</b>'
        f"<p>{escape(finding.message)}</p><p>{escape(finding.advice)}</p></div>"
    )


def _image(media_type: str, data: bytes, description: str) -> str:
    source = f"data:{media_type};base64,{base64.b64encode(data).decode()}"
    return f'<img src="{source}" alt="{description}">'


def _plot(layers: Sequence[LayerRecord], findings: Sequence[Finding]) -> str:
    try:
        figure = flow_figure(layers, findings)
    except ImportError as error:
        return f"<p>The plot is left out. {escape(str(error))}</p>"
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130)
    return _image("image/png", buffer.getvalue(), "Gradient flow by depth")


def _graph(layers: Sequence[LayerRecord], findings: Sequence[Finding]) -> str:
    if shutil.which("dot") is None:
        return (
            "<p>The graph is left out: it needs Graphviz, whose <code>dot</code> was not found.</p>"
        )
    try:
        svg = layer_graph(layers, findings).create(format="svg", encoding="utf-8")
    except (ImportError, OSError, AssertionError) as error:  # pydot asserts that `dot` succeeded.
        return f"<p>The graph is left out. {escape(str(error))}</p>"
    return f'<div class="scroll">{_image("image/svg+xml", svg, "Layer graph")}</div>'


def _table(layers: Sequence[LayerRecord], findings: Sequence[Finding]) -> str:
    marked = faults(layers, findings)
    columns = [c for c in _COLUMNS if any(getattr(r, c[1]) is not None for r in layers)]
    rows = ["<tr>" + "".join(f"<th>{title}</th>" for title, _, _ in columns) + "</tr>"]
    for index, record in enumerate(layers):
        values = [(getattr(record, attribute), form) for _, attribute, form in columns]
        cells = ["" if value is None else escape(form.format(value)) for value, form in values]
        start = f'<tr class="{marked[index].severity}">' if index in marked else "<tr>"
        rows.append(start + "".join(f"<td>{cell}</td>" for cell in cells) + "</tr>")
    return '<div class="scroll"><table>' + "\n".join(rows) + "</table></div>"
