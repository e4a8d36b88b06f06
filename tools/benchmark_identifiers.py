"""What is replaced by surrogates: benchmark_identifiers.py [FILE_OR_FOLDER ...]

It prints the share that is found of made-up identifiers, and the share that is replaced of other made-up numbers.
Then it prints each replacement in these files, for you to read.
"""

import argparse
import collections
import json
import random
import string
import urllib.parse
from collections.abc import Iterator
from pathlib import Path

import phonenumbers
from stdnum import ean, iban, luhn, numdb

from ctrl_ft.privacy import personal

NAMED = {
    "e-mail address": ["Write to {}.", "E-Mail: <{}>", "我的邮箱是{}，谢谢", "ایمیل من {} است"],  # noqa: RUF001
    "phone number": ["Call me on {} after six.", "Tel.: {}", "请拨打{}咨询", "تلفن: {}", "मेरा फोन नंबर {} है"],
    "card number": ["My card {} was declined.", "卡号{}", "شماره کارت {}"],
    "IBAN": ["IBAN: {}", "Please pay to IBAN {} by Friday."],
}
BARE = ["Thanks, Robin {}", "{}", "Use {} if that fails.", "It is {}, I think."]
MARKED = ["**{}**", "_{}_", "* {}", "Robin,12,{},3", "{} - 9am to 5pm", "Robin 2 * {}(work)", "|{}|"]
ISSUERS = [("4", 16), ("51", 16), ("2221", 16), ("37", 15), ("6011", 16), ("62", 19), ("36", 14)]
RARER_ISSUERS = [("5018", 12), ("6759", 13), ("6304", 18), ("2131", 15), ("1800", 15), ("2200", 19), ("81", 16)]
ZEROS = "0", "0", "\u0660", "\u06f0", "\u0966", "\uff10"
REGIONS = "US CA GB DE FR IT ES NL PL SE RU TR IR EG SA IN PK BD CN JP KR TH VN ID AU BR MX AR NG ZA KE".split()  # noqa: SIM905
FORMATS = {
    name: getattr(phonenumbers.PhoneNumberFormat, name.upper()) for name in ("e164", "international", "national")
}


def digits(rng: random.Random, count: int) -> str:
    return "".join(rng.choices(string.digits, k=count))


def grouped(rng: random.Random, text: str, marks: list[str]) -> str:
    return rng.choice(marks).join(text[at : at + 4] for at in range(0, len(text), 4))


def passing_luhn(rng: random.Random, prefix: str, length: int) -> str:
    number = prefix + digits(rng, length - len(prefix) - 1)
    return number + luhn.calc_check_digit(number)


def escaped(rng: random.Random, text: str) -> str:
    """Return the text as a URL, a page of HTML or a JSON string spells it."""
    entities = "".join(each if each.isalnum() else f"&#{ord(each)};" for each in text)
    return rng.choice([urllib.parse.quote(text), entities, json.dumps(text)[1:-1]])


def other_numbers(rng: random.Random) -> Iterator[str]:
    """Yield sentences whose numbers are no personal identifiers."""
    barcode = "40" + digits(rng, 10)
    book = "978" + digits(rng, 9)
    yield f"My order number is {digits(rng, rng.randrange(8, 17))}."
    yield f"I paid by card, and the tracking number {digits(rng, 16)} does not work."
    yield f"My phone has the IMEI {passing_luhn(rng, '35', 15)}."
    yield f"The jar says {barcode}{ean.calc_check_digit(barcode)}."
    yield f"I called about the book 978-{book[3]}-{book[4:7]}-{book[7:]}-{ean.calc_check_digit(book)}."
    yield f"It shows {digits(rng, rng.randrange(7, 20))} again."


def made_up(rng: random.Random) -> Iterator[tuple[str, str, str]]:
    """Each with its kind and its form."""
    name = rng.choice(["a.b", "first_last", "o'neil", "x+tag", "jörg", "иван"]) + digits(rng, rng.randrange(3))
    yield "e-mail address", "", f"{name}@{rng.choice(['mail.example', 'a-b.example.co.uk', 'пример.испытание'])}"
    kind = rng.choice([phonenumbers.PhoneNumberType.MOBILE, phonenumbers.PhoneNumberType.FIXED_LINE])
    number = phonenumbers.example_number_for_type(rng.choice(REGIONS), kind)
    number = phonenumbers.parse(
        f"+{number.country_code}{phonenumbers.national_significant_number(number)[:-4]}{digits(rng, 4)}"
    )
    for form, style in FORMATS.items():
        yield "phone number", form, phonenumbers.format_number(number, style)
    for form, issuers in (("", ISSUERS), ("of a rarer issuer", RARER_ISSUERS)):
        yield "card number", form, grouped(rng, passing_luhn(rng, *rng.choice(issuers)), ["", " ", "-"])
    country = rng.choice(["DE", "GB", "FR", "NL", "ES", "IT", "NO", "TR", "SA", "MT"])
    parts = (
        part.split("!")
        for part in numdb.get("iban")
        .info(country)[0][1]["bban"]
        .replace("n", "n ")
        .replace("a", "a ")
        .replace("c", "c ")
        .split()
    )
    account = "".join("BANKX"[: int(size)] if kind == "a" else digits(rng, int(size)) for size, kind in parts)
    yield "IBAN", "", grouped(rng, country + iban.calc_check_digits(f"{country}00{account}") + account, ["", " "])


def share_found(rounds: int) -> None:
    rng, outcomes = random.Random(0), collections.defaultdict(list)
    for kind, form, identifier in (each for _ in range(rounds) for each in made_up(rng)):
        zero = ord(rng.choice(ZEROS))
        spelled = identifier.translate({ord(str(digit)): zero + digit for digit in range(10)})
        settings = [
            ("named", NAMED[kind], spelled),
            ("bare", BARE, spelled),
            ("beside marks", MARKED, spelled),
            ("named and escaped", NAMED[kind], escaped(rng, spelled)),
        ]
        for setting, sentences, spelling in settings:
            text = rng.choice(sentences).format(spelling)
            found = [text[each.start : each.end] for each in personal.find(text)]
            outcomes[f"{kind} {form}".strip(), setting].append(any(spelling in each for each in found))
    for (kind, setting), each in outcomes.items():
        print(f"{kind}, {setting}: {sum(each) / len(each):.1%} of {len(each)}")


def share_of_false_alarms(rounds: int) -> None:
    rng = random.Random(0)
    alarms = [bool(personal.find(text)) for _ in range(rounds) for text in other_numbers(rng)]
    print(f"other numbers that are replaced: {sum(alarms) / len(alarms):.1%} of {len(alarms)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path)
    share_found(1000)
    share_of_false_alarms(1000)
    for root in parser.parse_args().paths:
        files = [path for path in sorted(root.rglob("*")) if path.suffix in (".txt", ".csv", ".py")] or [root]
        for path in (path for path in files if "site-packages" not in path.parts):
            text = path.read_text(encoding="utf-8", errors="replace")
            for start, end, kind, _ in personal.find(text):
                print(f"{path.relative_to(root)}\t{kind}\t{text[max(0, start - 30) : start]!r}\t{text[start:end]}")


if __name__ == "__main__":
    main()
