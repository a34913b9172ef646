import base64
import io
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import keras
import numpy as np
import pytest

import keras_gradcb as gradcb

NAMES = ["<script>alert(1)<", "say \"hi\" & 'bye'", r"$\frac$ \N {a|b}"]
needs_graphviz = pytest.mark.usefixtures("graphviz")


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.images, self.text = set(), {}, []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            self.images[dict(attributes)["alt"]] = dict(attributes)["src"]

    def handle_data(self, data):
        self.text.append(data)


@pytest.fixture(scope="module")
def diagnosis():
    """The second layer is dead. TensorFlow refuses such names at build time, so they come after."""
    keras.utils.set_random_seed(0)
    biases = ["zeros", keras.initializers.Constant(-20), "ones"]
    body = [keras.layers.Dense(4, "relu", bias_initializer=bias) for bias in biases]
    model = keras.Sequential([keras.Input([3]), *body])
    model.compile("sgd", "mse")
    for layer, name in zip([*body, model], [*NAMES, "<b>model"], strict=True):
        layer.name = name
    return gradcb.diagnose(model, np.random.default_rng(0).normal(size=(32, 3)), np.zeros((32, 4)))


def test_text_gives_verdict_evidence_and_advice(diagnosis):
    (finding,) = diagnosis.findings
    text = " ".join(str(diagnosis).split())
    assert "has 1 problem" in text and f"dead at '{NAMES[1]}'" in text
    assert finding.message in text and finding.advice in text


def test_plot_shows_the_measurements_and_keeps_names_as_text(diagnosis):
    figure = diagnosis.plot()
    figure.savefig(io.BytesIO())  # `$\frac$` would not parse as math.
    gradients, outputs = figure.axes
    assert gradients.get_yscale() == "log"
    assert list(gradients.lines[0].get_ydata()[1:]) == [
        r.gradient_norm for r in diagnosis.layers[1:]
    ]
    labels = [label.get_text().replace(r"\$", "$") for label in outputs.get_xticklabels()]
    assert labels == NAMES


@needs_graphviz
def test_graph_marks_the_faulty_layer_and_keeps_names_as_text(diagnosis):
    graph = diagnosis.plot_graph()
    assert [node.get("color") == "red" for node in graph.get_nodes()] == [False, True, False]
    assert len(graph.get_edges()) == 2
    svg = ElementTree.fromstring(graph.create(format="svg"))
    assert set(NAMES) <= {text.text for text in svg.iter("{http://www.w3.org/2000/svg}text")}


@needs_graphviz
def test_page_is_self_contained_and_keeps_names_as_text(diagnosis, tmp_path):
    diagnosis.save(tmp_path / "page.html")
    html = (tmp_path / "page.html").read_text(encoding="utf-8")
    page = Page(html)
    assert not page.tags & {"script", "link", "iframe"} and "<b>model" not in html
    assert set(NAMES) <= set(page.text)
    assert all(source.startswith("data:") for source in page.images.values())
    assert base64.b64decode(page.images["Gradient flow by depth"].split(",")[1])[1:4] == b"PNG"
    assert b"<svg" in base64.b64decode(page.images["Layer graph"].split(",")[1])


def test_notebook_view_without_graphviz_says_so(diagnosis, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    page = Page(diagnosis._repr_html_())
    assert list(page.images) == ["Gradient flow by depth"]
    assert "needs Graphviz" in "".join(page.text)


def test_graph_without_pydot_says_how_to_install_it(diagnosis, monkeypatch):
    monkeypatch.setitem(sys.modules, "pydot", None)
    with pytest.raises(ImportError, match="pip install"):
        diagnosis.plot_graph()
