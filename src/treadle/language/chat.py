"""Renders chat messages with a checkpoint's template, as transformers does, in Jinja's sandbox."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from treadle.errors import BadValueError

Messages = Sequence[Mapping[str, Any]]


def render(
    templates: str | Mapping[str, str], messages: Messages, variables: Mapping[str, Any]
) -> str:
    """The text up to where the assistant is to answer. `templates` is one, or several by name."""
    for message in messages:
        if not isinstance(message.get("role"), str) or (
            message.get("content") is None and "tool_calls" not in message
        ):
            raise BadValueError(f"a chat message has a 'role' and a 'content', not {message!r}")
    if not isinstance(templates, str):
        has_tools = variables.get("tools") is not None and "tool_use" in templates
        if (name := "tool_use" if has_tools else "default") not in templates:
            raise BadValueError(f"none of the chat templates {sorted(templates)} is the default")
        templates = templates[name]
    given = [{key: x for key, x in message.items() if x is not None} for message in messages]
    usual = {"tools": None, "documents": None, "add_generation_prompt": True}
    try:
        return _compiled(templates).render({**usual, **variables, "messages": given})
    except Exception as error:  # a template's expressions may raise anything
        raise BadValueError(f"the chat template failed: {error}") from error


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only renders them."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _as_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter escapes for HTML, and sorts the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


@lru_cache(maxsize=16)
def _compiled(source: str) -> Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    sandbox.filters["tojson"] = _as_json
    functions = {"raise_exception": _refuse, "strftime_now": lambda x: datetime.now().strftime(x)}
    return sandbox.from_string(source, functions)
