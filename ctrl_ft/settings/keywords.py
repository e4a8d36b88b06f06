"""Give a function that takes `**options` the signature and the help of those options."""

import dataclasses
import functools
import inspect
import os
import textwrap
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from ctrl_ft.settings import config_file, wording
from ctrl_ft.settings.inputs import Texts
from ctrl_ft.settings.options import PATHS, Options, kind

PathLike = str | os.PathLike[str]
Inputs = PathLike | Iterable[Any] | Mapping[str, PathLike | Iterable[Any] | Texts]
_Function = TypeVar("_Function", bound=Callable[..., Any])


def annotation(field: dataclasses.Field[Any]) -> str:
    """All that an option takes from Python, which is more than it holds."""
    if choices := field.metadata["choices"]:
        one = f"Literal[{', '.join(map(repr, choices))}]"
    else:
        one = "PathLike" if field.name in PATHS else "str" if kind(field) is tuple else kind(field).__name__
    if field.name == "json_schema":
        one = "PathLike | Mapping[str, Any]"
    if kind(field) is tuple:
        return "Inputs" if field.name.endswith("input") else f"{one} | Sequence[{one}]"
    return f"{one} | None" if field.default is None else one


def takes(options: type[Options]) -> Callable[[_Function], _Function]:
    """The function also takes `config`, a TOML file as for --config."""

    def decorate(function: _Function) -> _Function:
        signature = inspect.signature(function)
        declared = [p for p in signature.parameters.values() if p.kind != p.VAR_KEYWORD]
        taken = {p.name for p in declared}
        fields = [field for field in dataclasses.fields(options) if field.name not in taken]

        @functools.wraps(function)
        @wording.for_the_caller()
        def call(*arguments: Any, **given: Any) -> Any:
            direct = {name: given.pop(name) for name in taken & given.keys()}
            values = config_file.resolve(options, given)
            return function(*arguments, **direct, **{name: values[name] for name in values.keys() - taken})

        keyword = functools.partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY)
        added = [keyword(field.name, default=field.default, annotation=_Written(annotation(field))) for field in fields]
        added.append(keyword("config", default=None, annotation=_Written("PathLike | None")))
        call.__signature__ = signature.replace(parameters=[*declared, *added])  # type: ignore[attr-defined]
        meanings = {field.name: field.metadata["help"] for field in fields}
        meanings["config"] = "A TOML file with these names as keys. Keywords override it."
        lines = (
            textwrap.fill(f"    {name}: {text}", 100, subsequent_indent=" " * 8) for name, text in meanings.items()
        )
        call.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Args:", *lines])
        return call  # type: ignore[return-value]

    return decorate


class _Written(str):
    """An annotation that is shown as it is written, without quotes."""

    __repr__ = str.__str__
