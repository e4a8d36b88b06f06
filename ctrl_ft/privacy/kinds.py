"""The kinds of personal identifier, and one that was found in a text."""

from typing import Literal, NamedTuple

Kind = Literal["e-mail address", "phone number", "card number", "IBAN"]


class Found(NamedTuple):
    start: int
    end: int
    kind: Kind
    key: str  # The same for every spelling of one identifier.
