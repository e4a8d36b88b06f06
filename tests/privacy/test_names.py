"""Which words are withheld. SmolLM2's vocabulary is the dictionary, as it is in a default run."""

import itertools
import time

import pytest

from ctrl_ft.privacy import census, terms
from ctrl_ft.privacy.census import Census, Row
from ctrl_ft.privacy.names import NameFinder

FILLER = [
    f"{opening} my card {trouble} and I will mark it as lost. {ending}"
    for opening, trouble, ending in itertools.product(
        ["Hello,", "Today", "I think", "Sadly"],
        ["is late", "was stolen", "does not work", "has expired", "is at home"],
        ["Please help me.", "Can you send it to me?", "What is the name on the account?", "This is bad.", "Thanks."],
    )
]


@pytest.fixture(scope="module")
def token_id(smollm2):
    return smollm2.tokenizer.word_id


def lexicon_of(rows, token_id):
    counted = Census()
    for row in rows:
        counted.add(Row(row) if isinstance(row, str) else row)
    return counted.lexicon(token_id)


def withheld(text, token_id, rows=FILLER):
    finder = NameFinder(lexicon_of(rows, token_id), token_id)
    return " ".join(each.word.text for each in finder.find(text, terms.is_cased(text)))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("My name is Oluwaseun Vantongeren and my card is late.", "Oluwaseun Vantongeren"),
        ("Mark Baker lost my card.", "Mark Baker"),
        ("Please send it to Will.", "Will"),
        ("Send it to J. R. Quillon-Vane, please.", "J R Quillon Vane"),
        ("Send it to 14 Maple Avenue, flat 3B.", "14 Maple Avenue 3B"),
        ("It is QX7K2P, or XKQWPL, or 12-34-56, or AB/1234.", "QX7K2P XKQWPL 12-34-56 AB/1234"),
        ("I think @quill_99 has it.", "@quill_99"),
        ("SEND IT TO ZORVATH QUILLON", "ZORVATH QUILLON"),
        ("Please send it to priya raghunathan today.", "priya raghunathan"),
        ("Hello, my name is zorvath and I lost it.", "zorvath"),
        ("please send it to zorvath quillon at 14 maple avenue", "zorvath quillon 14 maple"),
        ("please send it to mark baker", "mark baker"),
        ("please send it to rose wood", "rose wood"),
        ("Позвоните Ивану Петрову", "Позвоните Ивану Петрову"),
        ("Unfortunately the replacement was flavorless, and NEVER came on the 2nd at 10am.", ""),
        ("unfortunately the replacement never came", ""),
        ("Send it to user48853@example.com.", ""),
    ],
)
def test_rare_names_addresses_and_references_are_withheld_and_ordinary_words_are_not(text, expected, token_id):
    assert withheld(text, token_id) == expected


@pytest.mark.parametrize(
    ("usual", "name"),
    [
        ("मेरा कार्ड नहीं आया, {} को बताइए", "ज़ोरवथ किलन"),
        ("بطاقتي لم تصل، أخبروا {} بذلك", "زورفاث كيلان"),
        ("我的卡还没到，请告诉{}这件事", "欧到卡"),  # Of characters that every row has.
        ("บัตรยังไม่มา กรุณาบอก {} ด้วย", "มายับ รกบา"),
    ],
)
def test_scripts_without_capitals_lose_their_rare_words_alone(usual, name, token_id):
    found = withheld(usual.format(name), token_id, [usual.format(f"{number} {number}") for number in range(30)])
    assert found.replace(" ", "") == name.replace(" ", "")


def test_a_word_that_stands_earlier_is_copied_unless_the_model_cannot_see_it(token_id):
    finder = NameFinder(lexicon_of(FILLER, token_id), token_id)
    text = "It is for Quillon. Please send it to Zorvath Quillon."

    def starts(seen_from):
        return [each.word.start for each in finder.find(text, True, seen_from)]

    assert starts(0) == [text.index("Quillon"), text.index("Zorvath")]
    assert starts(text.index("Please")) == [text.index("Zorvath"), text.rindex("Quillon")]


@pytest.mark.parametrize(("rows", "fewest"), [(100, 20), (30_000, 30)])
def test_a_name_is_learned_from_twenty_rows_or_one_in_a_thousand(rows, fewest, token_id):
    table = ["I use Zorblax."] * fewest + ["I use Quillix, yes Quillix."] * (fewest - 1)
    table += ["I use it."] * (rows - len(table))
    assert lexicon_of(table, token_id).names == ("Zorblax",)
    assert withheld("I use Zorblax and Quillix.", token_id, table) == "Quillix"


def test_a_sample_of_a_large_table_finds_the_same_names(token_id, monkeypatch):
    monkeypatch.setattr(census, "_MOST_CHARACTERS", 20_000)
    table = ["I use Quillix."] * 15 + ["I use it."] * 9000 + ["I use Zorblax."] * 1000
    assert lexicon_of(table, token_id).names == ("Zorblax",)


@pytest.mark.parametrize(
    ("form", "name"),
    [
        ("{row} Regards, {name}", "Zorvath Quillon"),
        ("{row}\n{name}", "Zorvath"),
        ("{row} Please ask {name} about it.", "Maria Okafor"),
        ("{row} Please ask {name} about it.", "Zorvath Quillon"),
        ("{row} Please ask {name} about it.", "Mark Baker"),
        ("{row} - {name}", "zorvath quillon"),
        ("{row} please ask {name} about it.", "zorvath quillon"),
        ("this is {name}. {row}", "mark baker"),
        ("{row} My booking is {name}.", "QX7K2P"),
        ("{row} I live at {name} Road.", "14 Quillon"),
        ("मेरा नाम {name} है। {row}", "ज़ोरवथ किलन"),
        ("{row} 请联系{name}。", "王小明"),
    ],
)
def test_a_customer_who_is_in_thirty_rows_is_withheld_all_the_same(form, name, token_id):
    table = [form.format(row=row, name=name) for row in FILLER[:30]] + FILLER[30:]
    table = [row.lower() for row in table] if name.islower() else table
    assert withheld(table[0], token_id, table).replace(" ", "") == name.replace(" ", "")


def test_a_frequent_customer_is_withheld_even_as_a_copy(token_id):
    table = [f"My name is Zorvath. {row} Regards, Zorvath" for row in FILLER[:30]] + FILLER[30:]
    assert withheld(table[0], token_id, table) == "Zorvath Zorvath"


@pytest.mark.parametrize("name", ["zorvath", "ज़ोरवथ"])
def test_a_customer_who_is_introduced_in_only_some_of_those_rows_is_withheld_in_all(name, token_id):
    table = [f"my name is {name}. it is late."] * 7 + [f"please ask {name} about it."] * 23
    table += [row.lower() for row in FILLER] + ["please ask about it."] * 20
    assert withheld(table[29], token_id, table) == name


@pytest.mark.parametrize(
    "phrase",
    [
        "I bank with Northwind.",
        "I called Zorblax Bank about it.",
        "It is on my Alexa.",
        "I told Aurora about it.",
        "It is for my Morgan Stanley account.",
        "The Zephyr X200 is broken.",
        "I bought it in San Francisco.",
        "Call me on Monday.",
        "My name is under review.",
    ],
)
def test_a_company_a_product_a_town_or_an_everyday_word_in_thirty_rows_is_learned(phrase, token_id):
    table = [f"{row} {phrase}" for row in FILLER[:30]] + FILLER[30:]
    assert withheld(table[0], token_id, table) == ""


def test_a_small_table_teaches_its_own_words_but_not_its_people(token_id):
    table = [f"the frobnitz is late, said {word}" for word in "quillax vorntz drimbel".split()] * 2
    table += ["my name is zorvath, and it is late"] * 6 + ["it is late"] * 12
    assert withheld("the frobnitz is for quillax, not zorvath", token_id, table) == "quillax zorvath"


def test_the_people_of_a_book_are_learned(token_id):
    book = [Row(f"{row} So said Elizabeth Bennet.", is_from_a_book=True) for row in FILLER]
    assert set(lexicon_of(book, token_id).names) == {"Elizabeth", "Bennet"}
    assert withheld("So said Elizabeth Bennet to Mr. Wickham.", token_id, book) == "Mr Wickham"


@pytest.mark.parametrize("unit", [" ", "a", "Ab ", "1 ", "a-", "卡", "thanks, ", "hi ", "12 a ", "."])
def test_long_runs_take_linear_time(unit, token_id):
    finder = NameFinder(lexicon_of(FILLER, token_id), token_id)
    began = time.process_time()
    finder.find(unit * 10_000, True)
    assert time.process_time() - began < 5  # A quadratic search would take minutes.
