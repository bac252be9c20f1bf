"""Run-time type checks of the option dataclasses, driven by their annotations."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import MISSING, fields
from functools import cache
from numbers import Integral, Real
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from tsdehaze.core.errors import OptionError

_get_type_hints: Callable[[Any], dict[str, Any]] = cache(get_type_hints)


def coerce_fields(options: Any) -> None:
    """Convert each field of a frozen dataclass to its annotated type. None selects the field's default.

    Raises OptionError for a value that has no lossless conversion, such as "false" for a bool.
    """
    hints = _get_type_hints(type(options))
    for field in fields(options):
        value = getattr(options, field.name)
        if value is None:
            value = field.default if field.default_factory is MISSING else field.default_factory()
        else:
            try:
                value = _coerce_value(value, hints[field.name])
            except TypeError:
                expected = getattr(hints[field.name], "__name__", "Union")
                expected = hints[field.name] if expected == "Union" else expected
                raise OptionError(
                    f"{field.name}={value!r} has the wrong type; expected {expected}."
                ) from None
        object.__setattr__(options, field.name, value)


def _coerce_value(value: Any, hint: Any) -> Any:
    origin, arguments = get_origin(hint) or hint, get_args(hint)
    if hasattr(value, "tolist"):  # a NumPy scalar or array
        value = value.tolist()
    if origin is UnionType:
        for alternative in arguments:
            with suppress(TypeError):
                return _coerce_value(value, alternative)
    elif origin is tuple and isinstance(value, tuple | list):
        return tuple(_coerce_value(item, arguments[0]) for item in value)
    elif origin is Mapping and isinstance(value, Mapping):
        return {str(key): str(item) for key, item in value.items()}
    elif origin is bool and value in (True, False):
        return bool(value)
    elif origin in (int, float):
        if isinstance(value, Integral if origin is int else Real) and not isinstance(value, bool):
            return value
    elif isinstance(value, origin):
        return value
    elif origin is str and isinstance(value, os.PathLike):
        return os.fspath(value)
    raise TypeError(value)
