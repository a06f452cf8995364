"""`treadle generate`, and `treadle compile` of a checkpoint."""

import io
import json
import re
import sys

import pytest

import treadle
from treadle.cli import main
from treadle.language.generation import Stream
from treadle.language.sequences import Decoder

SPEED = r"prompt: \d+ tokens in [\d.]+ s; generated: \d+ at [\d.]+ tokens a second.*\n"


def said(role, content):
    return {"role": role, "content": content}


@pytest.fixture
def generate(checkpoint, capsys, monkeypatch):
    """Gives stdout and stderr."""

    def run(*arguments, model=checkpoint.folder, stdin=b"", status=0):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin), "latin-1"))
        with pytest.raises(SystemExit) as stop:
            main(["generate", str(model), "-n", "6", *arguments])
        output = capsys.readouterr()
        assert stop.value.code == status, output.err
        return output

    return run


@pytest.fixture
def answer(checkpoint):
    return lambda prompt, **options: checkpoint.lm.generate(prompt, max_new_tokens=6, **options)


@pytest.fixture
def interrupted(monkeypatch):
    """Ctrl-C comes once, after two pieces. Gives the pieces."""
    pieces, following = [], Stream.__next__

    def interrupt(stream):
        if len(pieces) == 2:
            monkeypatch.setattr(Stream, "__next__", following)
            raise KeyboardInterrupt
        pieces.append(following(stream))
        return pieces[-1]

    monkeypatch.setattr(Stream, "__next__", interrupt)
    return pieces


def test_a_prompt_goes_through_the_template_unless_it_is_raw(generate, answer):
    out, err = generate("the fox", "--system", "be quick")
    assert out == answer([said("system", "be quick"), said("user", "the fox")]) + "\n"
    assert re.fullmatch(SPEED, err)
    options = {"temperature": 2, "top_k": 9, "top_p": 0.9, "repetition_penalty": 1.2, "seed": 5}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    assert generate("the fox", "--raw", *flags).out == answer("the fox", **options) + "\n"
    report = json.loads(generate("-", "--raw", "--json", stdin="é\r\nb".encode("utf-8-sig")).out)
    assert (report["text"], report["prompt_tokens"]) == (answer("é\nb"), 5)


def test_a_chat_remembers_reuses_its_prefix_and_outlives_ctrl_c(
    generate, answer, interrupted, monkeypatch
):
    held, feed = [], Decoder.feed
    monkeypatch.setattr(Decoder, "feed", lambda *x: held.extend(map(len, x[1])) or feed(*x))
    out, err = generate(stdin=b"the fox\r\n\nthe dog\n")
    assert held.count(0) == 1
    first = "".join(interrupted)
    second = answer([said("user", "the fox"), said("assistant", first), said("user", "the dog")])
    assert out == f"{first}\n{second}\n"
    assert re.fullmatch(SPEED * 2, err)


def test_ctrl_c_ends_a_lone_answer(generate, interrupted):
    assert generate("the fox", status=130).out == "".join(interrupted) + "\n"


def test_a_terminal_gets_no_control_code(generate, monkeypatch):
    pieces = iter(["\x1b[2J\té\u200d\n"])
    monkeypatch.setattr(Stream, "__next__", lambda _: next(pieces))
    monkeypatch.setattr(type(sys.stdout), "isatty", lambda _: True)
    assert generate("the").out == "\\x1b[2J\té\u200d\n\n"


def test_compile_saves_a_checkpoint(checkpoint, command, generate, answer, tmp_path):
    folder, saved = checkpoint.folder, tmp_path / "lm.treadle"
    report = json.loads(command(f"compile {folder} -o {saved} --json"))
    assert report["model"] == {"context": checkpoint.lm.context, "has_chat_template": True}
    assert generate("the", "--raw", model=saved).out == answer("the") + "\n"
    assert "already compiled" in generate("the", "--quantize", "int8", model=saved, status=1).err
    assert "treadle generate" in command(f"run {saved}", 1)
    assert "C library" in command(f"compile {folder} -o {tmp_path}/lm.so", 1)
    assert "would be overwritten" in command(f"compile {folder} -o {folder}/tokenizer.json", 1)


def test_bad_input_is_one_message(generate, tmp_path):
    def error(*arguments, **options):
        out, err = generate(*arguments, status=1, **options)
        assert (out, err.count("\n")) == ("", 1)
        return err

    assert "cannot be empty" in error("")
    assert "beyond the model's context" in error(stdin=b"fox " * 200)
    assert "UTF-8" in error(stdin="fox".encode("utf-16"))
    assert "top_p must be" in error("a", "--top-p", "3", model=tmp_path)
    assert "do not read stdin" in error("--mesh", "2")
    assert "cannot read" in error("a", model="no/such.treadle")
    for model in __file__, tmp_path, tmp_path / "absent":
        assert "not a language model" in error("a", model=model)
    assert "--raw" in generate("a", "--raw", "--system", "b", status=2).err
    (script := tmp_path / "a.py").write_text(
        "from tvm.script import relax as R\n"
        "@R.function\ndef main(x: R.Tensor([1], 'int8')): return x"
    )
    treadle.compile(script).save(tmp_path / "a.treadle")
    assert "`treadle run`" in error("a", model=tmp_path / "a.treadle")


def test_from_the_cache_not_even_a_terminal_brings_in_the_compiler(checkpoint, python):
    script = """
import io, sys
from treadle.cli import main

class Terminal(io.StringIO):
    isatty = lambda _: True

sys.stdout = sys.stderr = Terminal()
try:
    main(["generate", sys.argv[1], "the", "-n", "2"])
except SystemExit as stop:
    heavy = "torch", "transformers", "rich", "treadle.driver", "treadle.relax", "treadle.tir"
    print(stop.code, *sys.modules.keys() & heavy, file=sys.__stdout__)
"""
    assert python(script, checkpoint.folder) == "0"
