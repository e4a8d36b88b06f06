import contextlib
import json
import random
import re

import phonenumbers
import pytest
from stdnum import iban, luhn

from ctrl_ft import api
from ctrl_ft.privacy import personal, surrogates
from ctrl_ft.privacy.surrogates import Surrogates
from ctrl_ft.text import words
from tests.data.reading import documents
from tests.support import contents

MARKED = [
    "Write to [ada.l+x@sea.example].",
    "我的邮箱是[abc@qq.example]谢谢",
    "Room 12, [(415) 555-0142] 9am",
    "[415-555-0142] [415.555.0143]",
    "[+44 20 7946 0958] or [020 7946 0959]",
    "Call [555-0142]!",
    "Tel. [0171/2345678]",
    "Estoy en el [93 418 52 76] o en el [954 31 86 20].",
    "Si no estoy, avisen al [699315082].",
    "تلفن: [۰۹۱۲۳۴۵۶۷۸۹]",
    "मुझसे [९८७६५ ४३२१०] पर बात करें",
    "请找[１３８１２３４５６７８]张先生",
    "It is [4111 1111 1111 1111] 12/27",
    "[378282246310005], [٥٥٥٥-٥٥٥٥-٥٥٥٥-٤٤٤٤]",
    "To [GB82 WEST 1234 5698 7654 32] by noon, or [DE89370400440532013000].",
]
OTHERS = [
    "Call on 2024-01-15, 01.02.2024 or 01/02/2024 at 10:30:15.",
    "We phoned in 1999-2004 and sold 1234567 units for $4155550142.",
    "Order number 415-555-0142 costs 1 234 567,89 €, and ISBN 978-0-306-40615-7.",
    "123456789 + 987654321 = 1111111110, and 2345678-1234567=1111111",
    "x = 0x1234567890; y = w@self.weight; t = 1700000000; pi = 3.14159265358979",
    "See 192.168.100.200, icon@2x.png, git@host.example:a/b and https://me:pw@host.example/",
    "Readings: 7 1024 99 86400 31415 42 2718 365 365 2718 7 42 365 99 99 1024 7 86400 1",
    "4111 1111 1111 1112 and 2019 2020 2021 2022",
]


def bare(marked):
    return re.sub(r"[\[\]]", "", marked)


@pytest.mark.parametrize("marked", MARKED + OTHERS)
def test_identifiers_are_found_and_other_numbers_are_left_alone(marked):
    text = bare(marked)
    assert [text[found.start : found.end] for found in personal.find(text)] == re.findall(r"\[(.*?)\]", marked)


@pytest.mark.parametrize("marked", MARKED)
def test_a_stand_in_has_the_same_shape_cannot_be_real_and_is_known_again(marked):
    replaced = Surrogates(random.Random(0)).applied(bare(marked))
    pattern = "(.*?)".join(map(re.escape, re.split(r"\[.*?\]", marked)))
    for old, new in zip(
        re.findall(r"\[(.*?)\]", marked),
        re.fullmatch(pattern, replaced).groups() if "] [" not in marked else replaced.split(),
        strict=True,
    ):
        if "@" in old:
            assert new.endswith("@example.com")
        elif " " not in old:
            assert re.sub(r"\w", "x", old) == re.sub(r"\w", "x", new)
            assert {ord(c) - int(c) for c in old if c.isdigit()} == {ord(c) - int(c) for c in new if c.isdigit()}
    for found in personal.find(bare(marked)):
        stand_in = words.ascii_digits(replaced[found.start : found.end])
        if found.kind == "IBAN":
            assert not iban.is_valid(stand_in)
        if found.kind == "card number":
            assert not luhn.is_valid(re.sub("[ -]", "", stand_in))
    assert words.letters(surrogates.blanked(replaced)) == words.letters(re.sub(r"\[.*?\]", "", marked))
    assert Surrogates(random.Random(1)).applied(replaced) == replaced


@pytest.mark.parametrize("number", ["+44 20 7946 09{:02}", "415-555-01{:02}", "+33 6 39 98 12 {:02}"])
def test_each_stand_in_of_a_long_list_is_known_for_one(number):
    replaced = Surrogates(random.Random(0)).applied("Call " + ", ".join(map(number.format, range(40))))
    assert words.letters(surrogates.blanked(replaced)) == words.letters("Call")


def test_a_number_that_comes_again_is_replaced_without_the_long_numbers_before_it():
    replaced = Surrogates(random.Random(0)).applied("Call 415-555-0142. Orders 81234567 91234567 14155550142")
    assert "Orders 81234567 91234567 009" in replaced


@pytest.mark.parametrize(
    "text",
    [
        " ".join(f"9876{n} 43210" for n in range(6)),
        *(f"At 7 1024 99 42 2718 {number} is it." for number in ("98765-43210", "+91 98765 43210")),
    ],
)
def test_a_phone_number_is_found_among_others_and_by_its_marks_among_any_numbers(text):
    assert "43210" not in Surrogates(random.Random(0)).applied(text)


def regions_that_know(number):
    """Those in which libphonenumber takes it for a valid number or for a call to an emergency service."""
    regions = set()
    for region in phonenumbers.SUPPORTED_REGIONS:
        with contextlib.suppress(phonenumbers.NumberParseException):
            if phonenumbers.is_valid_number(phonenumbers.parse(number, region)):
                regions.add(region)
        if phonenumbers.connects_to_emergency_number(number, region):
            regions.add(f"emergency in {region}")
    return regions


@pytest.mark.parametrize("length", range(7, 18))
def test_a_fake_phone_number_is_no_emergency_number_and_is_valid_nowhere_unless_it_has_nine_digits(length):
    for seed, plus in enumerate(["", "", "", "+"]):
        fake = (
            Surrogates(random.Random(seed)).applied(f"Call {plus}{'41555501427391865'[:length]}").removeprefix("Call ")
        )
        assert regions_that_know(fake) == ({"TJ"} if length == 9 and not plus else set())


def test_a_fake_phone_number_that_is_a_json_number_is_no_emergency_number_and_is_valid_in_two_regions_at_most():
    for seed in range(5):
        fake = json.loads(Surrogates(random.Random(seed)).applied('{"phone": 4155550142}'))["phone"]
        assert regions_that_know(str(fake)) <= {"DE", "LU"}


@pytest.mark.parametrize(
    "fake",
    ["user48853@example.com", "000-086-2405", "+00 00 0086 2405", "0000 9530 2445 2613", "DE00000000056278818511"],
)
def test_the_fake_values_of_earlier_releases_are_still_recognized(fake):
    assert surrogates.blanked(f"Use {fake} 12 times").replace("+", "").split() == ["Use", "12", "times"]


@pytest.mark.parametrize("text", ["Call 415%20555%200142", "Call 415&#45;555&#45;014&#50;", '{"phone": 5550142}'])
def test_a_fake_value_is_recognized_among_escapes_and_as_a_json_number(text):
    assert not re.search(r"\d", surrogates.blanked(Surrogates(random.Random(0)).applied(text)))


def test_a_stand_in_does_not_depend_on_the_identifier():
    first, second = (Surrogates(random.Random(0)).applied(f"Call {each}") for each in ("415-555-0142", "212-555-0177"))
    assert first == second


@pytest.mark.parametrize("unit", ["1", "1 ", "a@", "a@b.", "+1 ", "(1)", "DE89 ", "000-", "%25", "\\", "a at ", "009 "])
def test_a_long_text_of_one_kind_is_searched_to_its_end(unit):
    text = unit * (20_000 // len(unit)) + " and ada@sea.example"
    assert surrogates.blanked(Surrogates(random.Random(0)).applied(text)).rstrip().endswith(" and")


def test_the_askers_identifiers_are_replaced_in_the_answer_too_and_a_fact_stays(capsys):
    asked, answer = "I am on +1 415 555 0142.", "We ring 4155550142. Or write to help@shop.example."
    chat = [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]
    for row in ({"prompt": f"{asked}\n", "completion": answer}, {"messages": chat}):
        (text,) = documents([row])["default"]
        first, second = (re.sub(r"\D", "", each) for each in re.findall(r"\d[\d ]+", text))
        assert first[-7:] == second[-7:] and "555" not in text
        assert "help@shop.example" in text
    assert "phone number: 2, such as " in (log := capsys.readouterr().err)
    assert "0142" not in log
    assert "4155550142" in documents([{"messages": chat}], keep_identifiers=True)["default"][0]


def test_a_long_document_is_never_cut_within_a_number_and_keeps_one_stand_in(tmp_path):
    (tmp_path / "a.txt").write_text("".join(f"{'word ' * (n % 7)}ring 020 7946 0958 " for n in range(900)))
    api.build_records(input={"A": tmp_path / "a.txt"}, model="scratch", output=tmp_path / "r")
    stored = b"".join(contents(tmp_path / "r").values()).replace(b"\0", b"")
    assert b"7946" not in stored
    assert len(set(re.findall(rb"ring (\d{3} \d{4} \d{4})", stored))) == 1
    assert json.loads((tmp_path / "r/manifest.json").read_text())["has_stand_ins"]
