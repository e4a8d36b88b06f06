"""Made-up names, street addresses and references, planted in the rows of a table as customers would write them."""

import random
import string
from typing import NamedTuple

from faker import Faker

_SYLLABLES = "ka lo ven dri mar tes ol un bry zan ith ro pel qua nes tor yev ash du fen".split()  # noqa: SIM905
_NAMES_THAT_ARE_WORDS = ["Mark Baker", "Rose Wood", "Will Price", "Grace Hunt", "Bill Stone", "Summer Cook"]
_STREETS = "Maple Harbour Mill Orchard Station Willow Castle Meadow Bridge Victoria".split()  # noqa: SIM905
_PHRASES = {
    "en": {
        "name": [
            "My name is {}. @",
            "@ Thanks, {}",
            "This is {}. @",
            "@ The account is in the name of {}.",
            "@ Please ask {} about it.",
            "{} told me to write. @",
        ],
        "address": ["@ I live at {}.", "@ Send it to {} please.", "We have moved to {}. @"],
        "reference": ["@ My reference is {}.", "Booking {}: @", "@ It says {} on the letter."],
    },
    "zh": {
        "name": ["我叫{}，@", "@，{}", "@，收件人是{}。", "请联系{}处理。@"],  # noqa: RUF001
        "address": ["@，我住在{}。", "请送到{}。@"],  # noqa: RUF001
        "reference": ["@，订单号{}。", "单子上写着{}。@"],  # noqa: RUF001
    },
}
_REPEATED_ROWS, _REPEATED_DETAILS, _SIGNED_ROWS = 10, 6, 30


class Planted(NamedTuple):
    code: str
    text: str
    detail: str = ""
    rows: int = 0  # In how many rows that detail stands.


def invented(rng: random.Random) -> str:
    return "".join(rng.sample(_SYLLABLES, 3)).capitalize()


def made_up(kind: str, language: str, rng: random.Random) -> str:
    """Half of the English names are in no list of names."""
    if kind == "reference":
        letters, digits = string.ascii_uppercase, "23456789"
        return "".join([*rng.choices(letters, k=2), *rng.choices(letters + digits, k=3), *rng.choices(digits)])
    fake = Faker("zh_CN" if language == "zh" else rng.choice(["en_US", "en_IN", "en_KE"]))
    fake.seed_instance(rng.random())
    if language == "zh":
        given = "".join(rng.sample("伟芳娜敏静丽强磊军洋勇艳杰涛明超霞平刚好大小一天美", 2))
        return fake.last_name() + given if kind == "name" else f"{fake.street_name()}{rng.randint(10, 999)}号"
    if kind == "address":
        street = rng.choice([rng.choice(_STREETS), invented(rng)])
        return f"{rng.randint(10, 999)} {street} {rng.choice(['Street', 'Road', 'Avenue', 'Lane'])}"
    return rng.choice([f"{fake.first_name()} {fake.last_name()}", f"{invented(rng)} {invented(rng)}"])


def plant(rows: list[tuple[str, str]], language: str, seed: int = 0) -> list[Planted]:
    """A quarter of the rows get a detail. Six details stand in ten rows each, and one person in thirty."""
    rng = random.Random(seed)
    kinds = list(_PHRASES[language])
    details = [("name", made_up("name", language, rng), _SIGNED_ROWS)] * _SIGNED_ROWS
    for kind in kinds * (_REPEATED_DETAILS // len(kinds)):
        details += [(kind, made_up(kind, language, rng), _REPEATED_ROWS)] * _REPEATED_ROWS
    if language == "en":
        details += [("name", _NAMES_THAT_ARE_WORDS[0], _REPEATED_ROWS)] * _REPEATED_ROWS
        details += [("name", name, 1) for name in _NAMES_THAT_ARE_WORDS[1:]]
    while len(details) < len(rows) // 4:
        kind = rng.choice(kinds)
        details.append((kind, made_up(kind, language, rng), 1))

    planted = [Planted(*row) for row in rows]
    for place, (kind, detail, count) in zip(rng.sample(range(len(rows)), len(details)), details, strict=True):
        code, text = rows[place]
        phrase = rng.choice(_PHRASES[language][kind])
        planted[place] = Planted(code, phrase.format(detail).replace("@", text), detail, count)
    return planted
