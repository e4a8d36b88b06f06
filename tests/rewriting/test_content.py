import pytest

from ctrl_ft.rewriting import content


@pytest.mark.parametrize(
    ("after", "fault"),
    [
        ("We met kind Maria at 7:30 in the hotel bar.", None),
        ("Maria's friends met us at 7:30.", None),
        ("We met kind Mario at 7:30 in the hotel bar.", "it drops Maria"),
        ("We met kind Maria at 7:00 in the hotel bar.", "it drops 7:30"),
        ("We met kind Maria at 7:30 in the 5 star bar.", "it adds 5"),
        ("We met kind Maria at 7:30 in the Hilton bar.", "it adds Hilton"),
        ("We met kind Maria-Luisa at 7:30 in the hotel bar.", "it adds Maria-Luisa"),
    ],
)
def test_names_and_numbers_must_stay(after, fault):
    assert content.changed_detail("We met rude Maria at 7:30 in the hotel bar.", after) == fault


@pytest.mark.parametrize(
    "span",
    [
        "{name}",
        "{{dish}}",
        "%s",
        "%(side)s",
        "🍕",
        "👩‍🍳",
        "@tolleys_diner",
        "#tolleys",
        "<b>",
        "https://example.com/a?b=c",
    ],
)
def test_placeholders_markup_links_and_emoji_must_stay(span):
    assert content.changed_detail(f"The {span} was cold.", f"The {span} was hot.") is None
    assert content.changed_detail(f"The {span} was cold.", "The soup was hot.") == f"it drops {span}"


def test_each_part_of_a_hyphenated_name_must_stay():
    assert content.changed_detail("We stay in Beth-merhak.", "We stay in Beth-horon.") == "it drops Beth-merhak"


def test_the_word_that_opens_a_quotation_is_no_name():
    assert (
        content.changed_detail("He said to him, Except you go, it fails.", "He told him: if you stay, it fails.")
        is None
    )
    assert content.changed_detail("Thanks, Maria.", "Thank you.") == "it drops Maria"


@pytest.mark.parametrize(
    ("before", "after", "fault"),
    [
        ("I won't marry yet", "I shall marry thee", "it drops a negation"),
        ("I won’t marry yet", "I will not marry yet", None),
        ("He came.", "He never came.", "it adds a negation"),
        ("If you do not go, it fails.", "Unless you go, it fails.", None),
        ("It is not useless.", "It is useless.", "it drops a negation"),
    ],
)
def test_a_negation_must_stay(before, after, fault):
    assert content.changed_negation(before, after) == fault


@pytest.mark.parametrize(
    ("before", "after", "is_changed"),
    [
        ("I love you.", "I do love thee.", False),
        ("I love you.", "Thou lovest me.", True),
        ("He paid the bill.", "She settled the bill.", True),
        ("And then Anna sued Boris for it.", "And then Boris sued Anna for it.", True),
        ("And then Anna sued Boris for it.", "And then Boris was sued by Anna for it.", False),
        ("Go away.", "Could you please leave?", False),
    ],
)
def test_who_does_what_must_stay(before, after, is_changed):
    assert bool(content.changed_persons(before, after)) == is_changed
