"""`treadle show --html`."""

import json
import random
from collections import Counter, defaultdict
from html.parser import HTMLParser
from pathlib import Path

import onnx.parser
import pytest

from treadle.inspection.diagram import Step, lanes_of

MODEL = """<ir_version: 9, opset_import: ["": 18]>
main (float[1, 2, n, 8] x) => (float[1, 2, n, 8] y)
{
    [turn] k = Transpose<perm = [0, 1, 3, 2]>(x)
    [scores] s = MatMul(x, k)
    [weights] p = Softmax(s)
    [mix] a = MatMul(p, x)
    [bend] b = Relu(a)
    [residual] y = Add(b, x)
}"""
ODD = "</pre></style><script>alert(1)</script>\"'><img src=x onerror=alert(2)>&amp;\n\x1b[2J"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = Counter(), defaultdict(list), defaultdict(list)
        self._section = None
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        for key, value in attributes:
            self.attributes[key].append(value)
        if tag == "section":
            self._section = dict(attributes)["id"]

    def handle_data(self, data):
        self.text[self._section].append(data)


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(model := onnx.parser.parse_model(MODEL), "model.onnx")
    return model


def test_the_page_has_the_graph_the_groups_the_passes_and_the_profile(model, command):
    report = json.loads(command("show model.onnx --html a.html --size n=40 --seconds 0 --json"))
    assert report == {"page": {"saved": "a.html", "has_profile": True}}
    page = Page("a.html")
    assert {node.name for node in model.graph.node} <= set(page.text["graph"])
    for section in "fusion", "profile":
        assert any("bend, residual" in text for text in page.text[section])
        assert any("scores, weights, mix" in text for text in page.text[section])
    assert "Inputs: x  float32  [1, 2, 40, 8]" in page.text["profile"]
    assert any(text.startswith("-") and "softmax" in text for text in page.text["passes"])
    assert any(text.startswith("+") and "attention" in text for text in page.text["passes"])
    assert set(page.attributes["href"]) <= {f"#{name}" for name in page.attributes["id"]}


def test_names_stay_text(model, command):
    model.graph.node[4].name = ODD
    for info in *model.graph.input, *model.graph.output:
        info.type.tensor_type.shape.dim[2].dim_param = ODD
    model.graph.output[0].name = model.graph.node[-1].output[0] = f"{ODD}y"
    onnx.save(model, "<b>.onnx")
    command("show <b>.onnx --html a.html --seconds 0")
    page = Page("a.html")
    assert not page.tags.keys() & {"script", "img", "link", "iframe"}
    assert not page.attributes.keys() & {"src", "onerror"}
    assert "<b>.onnx" in page.text[None]
    assert {repr(ODD), repr(f"{ODD}y")} <= set(page.text["graph"])
    assert "\x1b" not in Path("a.html").read_text("utf-8")
    for stage in "imported", "scheduled", "llvm", "asm":
        assert "\x1b" not in command(f"show <b>.onnx --stage {stage}")


def test_a_model_that_cannot_run_here_has_all_but_the_profile(model, command):
    Path("a.py").write_text(
        "from tvm.script import relax as R\n@R.function\n"
        "def main(x: R.Tensor(['n'], 'int8'), y: R.Tensor(['n * 2'], 'int8')): return y + y"
    )
    assert "has_profile=False" in command("show a.py --html a.html")
    assert "There is no profile: " in "".join(Page("a.html").text["profile"])
    assert "add" in Page("a.html").text["kernels"]
    assert "no size named 'm'" in command("show a.py --html a.html --size m=1", 1)
    assert "cannot write" in command("show a.py --html no/a.html", 1)
    assert "takes no --stage" in command("show a.py --html a.html --stage asm", 2)


def test_a_pass_that_drops_a_weight_is_not_shown_to_change_the_later_ones(model, command):
    text = """<ir_version: 9, opset_import: ["": 18]>
    main (float[2] x) => (float[2] y) <float[2] v = {1, 2}, float[2] w = {3, 4}>
    { unused = Sub(x, v)  y = Mul(x, w) }"""
    onnx.save(onnx.parser.parse_model(text), "model.onnx")
    command("show model.onnx --html a.html --seconds 0")
    lines = Page("a.html").text["passes"]
    assert [line[0] for line in lines if "R.subtract" in line] == ["-"]
    assert not [line for line in lines if "R.multiply" in line and line[0] == "+"]


def test_no_step_stands_on_the_lane_of_a_live_value():
    choose = random.Random(0)
    operands = [choose.sample(range(row), min(row, choose.randrange(3))) for row in range(200)]
    lanes = lanes_of([Step("", None, "", [], each) for each in operands])
    for row, each in enumerate(operands):
        assert all(lanes[source] not in lanes[source + 1 : row] for source in each)
