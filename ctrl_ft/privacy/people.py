"""Given names and surnames of some seventy countries, folded to small letters. The lists are Faker's."""

import functools
import importlib
import pkgutil
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ctrl_ft.text import words

_ENGLISH = "en_US", "en_GB"
_CHINESE_SURNAMES = 100  # The commonest, which cover most people. The rest are mostly everyday characters.


class NameLists(NamedTuple):
    given: frozenset[str]
    surnames: frozenset[str]
    usual_given: frozenset[str]  # Those that are seldom a brand: the English ones, and all in scripts without capitals.
    usual_surnames: frozenset[str]  # The English ones.
    han_surnames: frozenset[str]  # Chinese and Japanese ones, after which the given name follows without a space.


def _listed(locales: Iterable[str], kind: str) -> Iterator[str]:
    """Each locale has several lists of a kind, such as `first_names_female`. The commonest names come first."""
    for locale in locales:
        provider = importlib.import_module(f"faker.providers.person.{locale}").Provider
        for attribute, names in vars(provider).items():
            if attribute.startswith(kind) and isinstance(names, list | tuple | dict):
                yield from map(words.folded, names)


@functools.cache
def name_lists() -> NameLists:
    from faker.providers import person

    locales = [module.name for module in pkgutil.iter_modules(person.__path__)]
    given = frozenset(_listed(locales, "first_names"))
    caseless = {name for name in given if name == name.upper()}
    chinese = list(_listed(["zh_CN"], "last_names"))[:_CHINESE_SURNAMES]
    return NameLists(
        given=given,
        surnames=frozenset(_listed(locales, "last_names")),
        usual_given=frozenset({*_listed(_ENGLISH, "first_names"), *caseless}),
        usual_surnames=frozenset(_listed(_ENGLISH, "last_names")),
        han_surnames=frozenset({*chinese, *_listed(["ja_JP"], "last_names")}),
    )
