"""`treadle generate`: streams a language model's text, or chats with it."""

import io
import json
import re
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import typer

import treadle
from treadle.cli.opening import open_language_model
from treadle.cli.options import Cache, Mesh, Quantize, Shard, Target, Threads, examples
from treadle.cli.ranks import on_ranks, parse_sharding
from treadle.cli.report import Record, escaped
from treadle.errors import BadValueError, Error
from treadle.runtime.distributed.shards import saved_mesh

EXAMPLES = examples(
    "generate HuggingFaceTB/SmolLM2-135M-Instruct 'Why is the sky blue?'",
    "generate HuggingFaceTB/SmolLM2-360M-Instruct --quantize int8 --system 'Be brief.'",
    "generate openai-community/gpt2 'Once upon a time' --temperature 0.8 -n 64",
    "generate model.treadle Hello --json",
)
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_SPEED = (
    "prompt: {prompt_tokens} tokens in {prompt_seconds:.2f} s; "
    "generated: {tokens} at {tokens_per_second:.1f} tokens a second"
)
_CUT_SHORT: dict[str | None, str] = {
    "length": "; stopped at --max-new-tokens",
    "context": "; the context is full",
}


def _option(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, show_default="the checkpoint's")


def generate(
    context: typer.Context,
    source: Annotated[
        str,
        typer.Argument(metavar="MODEL", help="A name on the hub, a folder, or a saved file."),
    ],
    prompt: Annotated[
        str | None,
        typer.Argument(metavar="PROMPT", help="With -, all of stdin. With none, a chat."),
    ] = None,
    system: Annotated[str | None, typer.Option(help="A system message to start with.")] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the prompt, with no chat template.")
    ] = False,
    max_new_tokens: Annotated[
        int | None, _option("The most tokens in an answer.", "--max-new-tokens", "-n")
    ] = None,
    temperature: Annotated[float | None, _option("0 is greedy.")] = None,
    top_k: Annotated[int | None, _option("Draw from so many tokens, or at 0 from all.")] = None,
    top_p: Annotated[float | None, _option("Draw from those that weigh this much.")] = None,
    min_p: Annotated[float | None, _option("Drop those below this share of the best.")] = None,
    repetition_penalty: Annotated[float | None, _option("1 is none.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes the draws repeatable.")] = None,
    stop: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="End before this text.")
    ] = None,
    mesh: Mesh = None,
    shard: Shard = None,
    quantize: Quantize = None,
    target: Target = "cpu",
    threads: Threads = None,
    cache: Cache = True,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print each answer whole, as a line of JSON.")
    ] = False,
) -> None:
    """Stream text from a language model, or chat with it."""
    from treadle.language.settings import settings_of

    options = {
        "max_new_tokens": max_new_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "repetition_penalty": repetition_penalty,
        "seed": seed,
        "stop": stop or None,
    }
    settings_of(options, {})  # so that a bad one does not wait for the compiler
    if raw and system is not None:
        raise typer.BadParameter("--system needs the chat template, which --raw leaves out")
    sharding = parse_sharding(mesh, shard)
    if prompt in (None, "-") and (mesh or saved_mesh(source)):
        raise BadValueError("the ranks of a mesh do not read stdin: give the prompt as an argument")
    prompt = "".join(_lines()) if prompt == "-" else prompt
    if prompt == "":
        raise BadValueError("a prompt cannot be empty")
    with on_ranks(context, Path(source), sharding["mesh"]) as reports, warnings.catch_warnings():
        lm = open_language_model(source, target, threads, cache, quantize, **sharding)
        warnings.showwarning = _warn
        if system is not None and not lm.has_chat_template:
            raise BadValueError("--system needs a chat template, and the model has none")
        opening = [] if system is None else [{"role": "system", "content": system}]
        messages = opening if lm.has_chat_template and not raw else None
        conversation = _Conversation(lm, messages, options, as_json, reports)
        if prompt is None:
            _chat(conversation)
        else:
            conversation.answer(prompt)


@dataclass
class _Conversation:
    lm: "treadle.LanguageModel"
    messages: list[Record] | None
    """None if each text is to be continued on its own, with no chat template."""
    options: Any
    as_json: bool
    reports: bool

    def __post_init__(self) -> None:
        self._sequence = self.lm.sequence()

    def answer(self, text: str) -> None:
        """An answer that Ctrl-C cuts short is remembered as far as it went."""
        question, start = {"role": "user", "content": text}, time.perf_counter()
        prompt = text if self.messages is None else [*self.messages, question]
        stream = self.lm.stream(prompt, sequence=self._sequence, **self.options)
        read, answer = time.perf_counter(), ""
        try:
            for piece in stream:
                answer += piece
                if self.reports and not self.as_json:
                    _write(piece)
        finally:
            if self.messages is not None:
                self.messages += question, {"role": "assistant", "content": answer}
            count, end = len(stream.tokens), time.perf_counter()
            # The first token comes of reading the prompt, and takes no step of its own.
            rate = (count - 1) / (end - read) if count > 1 else count / (end - start)
            report = {
                "text": answer,
                "finish_reason": stream.finish_reason,
                "prompt_tokens": len(stream.prompt_tokens),
                "prompt_seconds": read - start,
                "tokens": count,
                "tokens_per_second": rate,
            }
            if self.reports:
                print(json.dumps(report) if self.as_json else "", flush=True)
                if not self.as_json:
                    _note(_SPEED.format_map(report) + _CUT_SHORT.get(stream.finish_reason, ""))


def _chat(conversation: _Conversation) -> None:
    """A line is a turn. Someone at a terminal can go on after an error, and a pipe cannot."""
    is_typed = sys.stdin.isatty()
    for line in _typed_lines() if is_typed else _lines():
        try:
            if line.strip():
                conversation.answer(line.removesuffix("\n"))
        except KeyboardInterrupt:
            pass
        except Error as error:
            if not is_typed:
                raise
            _note(f"error: {error}")


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import_module("readline")  # which gives `input` editing and history
    ending = "Ctrl-Z and Enter" if sys.platform == "win32" else "Ctrl-D"
    _note(f"Ctrl-C stops an answer, and {ending} ends the chat.")
    with suppress(EOFError):
        while True:
            try:
                yield input("> " if sys.stdout.isatty() else "")
            except KeyboardInterrupt:  # which may have been meant for an answer that just ended
                _note("")
    _note("")


def _lines() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    try:
        yield from sys.stdin
    except UnicodeDecodeError as error:
        raise BadValueError(f"stdin must be text in UTF-8: {error}") from None


def _note(text: str) -> None:
    print(escaped(text), file=sys.stderr)


def _write(text: str) -> None:
    """A terminal is given no control code to obey."""
    shown = _CONTROLS.sub(lambda code: escaped(code[0]), text) if sys.stdout.isatty() else text
    print(shown, end="", flush=True)


def _warn(message: Warning | str, *where: Any, **details: Any) -> None:
    _note(f"warning: {message}")
