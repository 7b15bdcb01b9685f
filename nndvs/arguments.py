"""Run-time validation of the public Python API's arguments against their type annotations."""

import inspect
import reprlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import wraps
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, TypeAliasType, Union, get_args, get_origin

from nndvs.errors import ArgumentError


def validate_arguments[**Parameters, Result](function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Decorate `function` so that each annotated argument goes through `convert_argument`."""
    signature = inspect.signature(function)

    @wraps(function)
    def call_validated(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        __tracebackhide__ = True  # pytest omits this frame
        bound = signature.bind(*args, **kwargs)
        for name, value in bound.arguments.items():
            if (annotation := signature.parameters[name].annotation) is not inspect.Parameter.empty:
                bound.arguments[name] = convert_argument(name, value, annotation)
        return function(*bound.args, **bound.kwargs)

    return call_validated


def convert_argument(name: str, value: Any, annotation: Any) -> Any:
    """Return `value` as the annotated type, or raise ArgumentError. Ranges and choices are the caller's to check.

    Strings convert to paths, and numbers such as NumPy scalars and Fractions to built-in numbers of the same value.
    """
    if type(value) is annotation:
        return value
    members = _list_union_members(annotation)
    for member in members:
        runtime_type = get_origin(member) or member
        if runtime_type in (Sequence, Iterable) and isinstance(value, str | bytes):
            continue
        if runtime_type in (Sequence, Iterable) and isinstance(value, Iterable) and get_args(member) == (Path,):
            return [convert_argument(f"{name}[{index}]", item, Path) for index, item in enumerate(value)]
        if isinstance(value, runtime_type) and not (runtime_type is int and isinstance(value, bool)):
            return value
    for member in members:
        with suppress(TypeError, ValueError, OverflowError):
            return _convert_scalar(value, member)
    expected = " or ".join(dict.fromkeys("None" if member is NoneType else member.__name__ for member in members))
    raise ArgumentError(f"Expected {expected} for {name}, got {type(value).__name__}: {reprlib.repr(value)}.")


def _list_union_members(annotation: Any) -> list[Any]:
    if isinstance(annotation, TypeAliasType):
        return _list_union_members(annotation.__value__)
    if get_origin(annotation) in (Union, UnionType):
        return [member for argument in get_args(annotation) for member in _list_union_members(argument)]
    if get_origin(annotation) is Literal:
        return [type(choice) for choice in get_args(annotation)]
    return [annotation]


def _convert_scalar(value: Any, target_type: Any) -> Any:
    if target_type is Path:
        return Path(value)
    is_number = hasattr(value, "__float__") and not isinstance(value, str | bool | complex)
    if target_type in (bool, int, float) and is_number:
        number = float(value)
        if target_type is float or target_type(number) == number:
            return target_type(number)
    raise TypeError
