"""Give a function that takes `**options` the signature and the help of those options."""

import contextlib
import dataclasses
import functools
import inspect
import os
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from ctrl_ft.messages.errors import DiskError
from ctrl_ft.messages.flags import spelled_for
from ctrl_ft.settings import config_file
from ctrl_ft.settings.inputs import Texts
from ctrl_ft.settings.options import PATHS, Options, kind

PathLike = str | os.PathLike[str]
Inputs = PathLike | Iterable[Any] | Mapping[str, PathLike | Iterable[Any] | Texts]
_Function = TypeVar("_Function", bound=Callable[..., Any])


def _single_annotation(field: dataclasses.Field[Any]) -> str:
    """The annotation of one value of an option."""
    if field.name == "json_schema":
        return "PathLike | Mapping[str, Any]"
    if field.metadata["choices"]:
        return f"Literal[{', '.join(map(repr, field.metadata['choices']))}]"
    if field.name in PATHS:
        return "PathLike"
    return "str" if kind(field) is tuple else str(kind(field).__name__)


def annotation(field: dataclasses.Field[Any]) -> str:
    """The type annotation of an option's keyword, as text.

    It covers all that Python may pass, such as a `Path`, which is more than the field holds.
    """
    single = _single_annotation(field)
    if kind(field) is tuple:
        return "Inputs" if field.name.endswith("input") else f"{single} | Sequence[{single}]"
    return f"{single} | None" if field.default is None else single


def _keyword(name: str, default: Any, written: str) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=_Written(written))


def _docstring(function: Callable[..., Any], fields: Iterable[dataclasses.Field[Any]]) -> str:
    """The function's docstring, followed by the help of each option."""
    meanings = {field.name: field.metadata["help"] for field in fields}
    meanings["config"] = "A TOML file with these names as keys. Keywords override it."
    lines = [textwrap.fill(f"    {name}: {text}", 100, subsequent_indent=" " * 8) for name, text in meanings.items()]
    return "\n".join([inspect.getdoc(function) or "", "", "Args:", *lines])


@contextlib.contextmanager
def errors_for_python() -> Iterator[None]:
    """Within the block, errors spell options as keywords, and a plain `OSError` becomes a `DiskError`.

    Use it around each public function. If a command has called that function, options are still spelled as flags.
    """
    try:
        with spelled_for("python"):
            yield
    except OSError as error:
        if type(error) is OSError:  # Its subclasses, such as PermissionError, already say what is wrong.
            raise DiskError(error) from error
        raise


def takes(options: type[Options]) -> Callable[[_Function], _Function]:
    """Decorate a function of `**options`, so that its signature and its docstring list each option as a keyword.

    The function also gains the keyword `config`, a TOML file of options as for --config.
    """

    def decorate(function: _Function) -> _Function:
        signature = inspect.signature(function)
        declared = [parameter for parameter in signature.parameters.values() if parameter.kind != parameter.VAR_KEYWORD]
        taken = {parameter.name for parameter in declared}
        fields = [field for field in dataclasses.fields(options) if field.name not in taken]

        @functools.wraps(function)
        @errors_for_python()
        def call(*arguments: Any, **given: Any) -> Any:
            direct = {name: given.pop(name) for name in taken & given.keys()}
            values = config_file.resolve(options, given)
            return function(*arguments, **direct, **{name: values[name] for name in values.keys() - taken})

        added = [_keyword(field.name, field.default, annotation(field)) for field in fields]
        added.append(_keyword("config", None, "PathLike | None"))
        call.__signature__ = signature.replace(parameters=[*declared, *added])  # type: ignore[attr-defined]
        call.__doc__ = _docstring(function, fields)
        return call  # type: ignore[return-value]

    return decorate


class _Written(str):
    """An annotation that is shown as it is written, without quotes."""

    __repr__ = str.__str__
