"""Turns a field's annotation into the function that checks and converts what is passed for it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

import numpy as np

from treadle.dtype import DataType
from treadle.errors import Error
from treadle.ir.containers import Array, Map, freeze

Coercion = Callable[[Any], Any]


class MismatchError(Exception):
    """A value does not fit an annotation. Whoever knows the field's name reports it."""


def coercion(annotation: Any) -> Coercion:
    """Return the conversion to `annotation`, which raises `MismatchError` where there is none.

    A class with a `coerce` class method says itself what converts to it: `PrimExpr` takes numbers.
    """
    origin, args = get_origin(annotation), get_args(annotation)
    if annotation is Any:
        return freeze
    if origin in (Union, UnionType):
        return _to_union(args)
    if origin is Sequence:
        return _to_array(coercion(args[0]), args[0])
    if origin in (Mapping, dict):
        return _to_mapping(Map if origin is Mapping else dict, *map(coercion, args))
    return _to_class(origin or annotation)


def _to_class(cls: type) -> Coercion:
    convert: Coercion | None = _SCALARS.get(cls) or getattr(cls, "coerce", None)
    if convert is None and issubclass(cls, Enum):
        convert = cls

    def to_class(value: Any) -> Any:
        if isinstance(value, cls):
            return value
        if convert is not None:
            try:
                converted = convert(value)
            except Error:
                raise
            except (TypeError, ValueError):
                raise MismatchError(value) from None
            if isinstance(converted, cls):
                return converted
        raise MismatchError(value)

    return to_class


def _to_union(options: tuple[Any, ...]) -> Coercion:
    exact = {option for option in options if isinstance(option, type)}
    attempts = [coercion(option) for option in options if option is not NoneType]

    def to_union(value: Any) -> Any:
        if type(value) in exact:
            return value
        for attempt in attempts:
            try:
                return attempt(value)
            except MismatchError:
                continue
        raise MismatchError(value)

    return to_union


def _to_array(item: Coercion, annotation: Any) -> Coercion:
    cls = annotation if isinstance(annotation, type) and annotation is not Any else ()

    def to_array(value: Any) -> Array[Any]:
        if type(value) is Array or type(value) is list:  # most often, nothing needs converting
            for element in value:
                if not isinstance(element, cls):
                    break
            else:
                return value if type(value) is Array else Array(value)
        if value is None:
            return Array()
        if not isinstance(value, list | tuple) and (
            isinstance(value, str) or not isinstance(value, Iterable)
        ):
            raise MismatchError(value)
        return Array(map(item, value))

    return to_array


def _to_mapping(kind: type[dict[Any, Any]], key: Coercion, item: Coercion) -> Coercion:
    def to_mapping(value: Any) -> dict[Any, Any]:
        if value is None or (type(value) is kind and not value):
            return kind()
        if not hasattr(value, "items"):
            raise MismatchError(value)
        return kind({key(k): item(v) for k, v in value.items()})

    return to_mapping


def _to_float(value: Any) -> Any:
    number = getattr(value, "value", value)  # a constant of the IR holds its number there
    return float(number) if isinstance(number, int | float | np.number) else value


_SCALARS: dict[type, Coercion] = {
    int: operator.index,
    bool: lambda value: bool(value if isinstance(value, np.bool_) else operator.index(value)),
    float: _to_float,
    str: lambda value: getattr(value, "value", value),
    DataType: DataType,
}
