"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import onnx.parser
import pytest
from typer.main import get_command

from treadle.cli.commands import app

ROOT = Path(__file__).parents[1]
PAGES = {
    page.relative_to(ROOT).as_posix(): page.read_text("utf-8")
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))
}
DOWNLOADS = re.compile(r"hf://|from_pretrained|LanguageModel\(")
MODEL = """<ir_version: 9, opset_import: ["": 18]>
main (float[batch_size, 4] x) => (float[batch_size, 4] y) { y = Relu(x) }"""
"""What the examples find as `model.onnx`."""


def code(page, language):
    """A page's blocks in one language, with blanks for the rest so that lines keep their place."""
    lines, indent = [], None
    for line in PAGES[page].splitlines():
        if line.strip().startswith("```"):
            indent = line.index("`") if line.strip() == f"```{language}" else None
            line = ""
        lines.append("" if indent is None else line[indent:])
    return "\n".join(lines)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.download] if DOWNLOADS.search(script) else [])
        for page in PAGES
        if (script := code(page, "python")).strip()
    ],
)
def test_a_pages_python_runs_as_one_program(page, tmp_path, request):
    if "opencl" in code(page, "python"):
        request.getfixturevalue("opencl")
    onnx.save(onnx.parser.parse_model(MODEL), tmp_path / "model.onnx")
    (tmp_path / "example.py").write_text(code(page, "python"), "utf-8")
    done = subprocess.run(
        [sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, f"the line numbers are those of {page}:\n{done.stderr}"


def test_the_command_accepts_each_line_that_is_shown():
    lines = [line for page in PAGES for line in code(page, "sh").replace("\\\n", "").splitlines()]
    calls = [shlex.split(line, comments=True) for line in lines if line.startswith("treadle ")]
    assert calls
    for _, name, *arguments in calls:
        assert get_command(app).commands[name].make_context(name, arguments).params["source"]


def test_links_lead_to_files_and_headings():
    def anchors(path):
        headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings}

    broken = []
    for page, text in PAGES.items():
        prose = re.sub(r"```.*?```|`[^`\n]*`", "", text, flags=re.DOTALL)
        for file, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
            path = (ROOT / page).parent / file if file else ROOT / page
            if not path.exists() or (anchor and anchor not in anchors(path)):
                broken.append(f"{page}: {file}#{anchor}")
    assert not broken, "\n".join(broken)
