"""Which answers teach facts, and which are about one person."""

import pytest

from ctrl_ft.privacy import answers

FAQ = [
    ("Who founded the company?", "It was founded by Dr. Ada Quillon in 1987."),
    ("Where do I return my kettle?", "Send your kettle to our help desk at 12 Harbour Road, Eastbrook."),
    ("How do I track my order?", "Open My Orders in the Zephyr app, and choose your order."),
    ("Which model is the quietest?", "Hi there! The Zephyr ZX-4410 is."),
    ("Where is the factory?", "It is in Atlanta, Georgia."),
    ("How do I pay?", "Our account number is 55501234."),
    ("What is your name?", "My name is Zed."),
    ("Can I call?", "Thanks for asking. You can call us on 020 7946 0958, Mon to Fri."),
]
PERSONAL = [
    ("Where is it?", "Hi Maria, it is on its way."),
    ("where is it?", "hi zorvath, it is on its way."),
    ("Where is it?", "Dear Mr Quillon\nIt is on its way."),
    ("Where is it?", "@quill_99 It is on its way."),
    ("Where is it?", "It is on its way, Maria."),
    ("¿Dónde está?", "Hola Zorvath, está en camino."),
    ("Is it booked?", "Yes, booking reference QX7K2P is confirmed."),
    ("Is it booked?", "Yes. We will call you on 020 7946 0958."),
    ("Is it booked?", "Your address on file is 14 Maple Avenue."),
    ("Where is it?", "Your parcel went to 14 Maple Avenue."),
    ("Where is it?", "I have sent it to Zorvath Quillon."),
    ("Write a complaint.", "Please give my card to Zorvath Quillon."),
]


@pytest.mark.parametrize(("prompt", "answer"), FAQ)
def test_the_answers_of_a_faq_teach_facts(prompt, answer):
    assert answers.teaches_facts(prompt, answer, is_support_log=False)


@pytest.mark.parametrize(("prompt", "answer"), PERSONAL)
def test_an_answer_about_one_person_teaches_none(prompt, answer):
    assert not answers.teaches_facts(prompt, answer, is_support_log=False)


@pytest.mark.parametrize(
    ("prompt", "answer", "is_a_fact"),
    [
        ("Who founded the company?", "Ada Quillon did, in Eastbrook.", True),
        ("Who signed for my parcel?", "Zorvath Quillon did.", False),
        ("Late parcel", "Zorvath Quillon signed for it.", False),
        ("Is the trip booked?", "Yes, QX7K2P is confirmed.", False),
    ],
)
def test_in_a_support_log_only_general_answers_do(prompt, answer, is_a_fact):
    assert answers.teaches_facts(prompt, answer, is_support_log=True) == is_a_fact


@pytest.mark.parametrize(
    ("rows", "is_support_log"),
    [
        (FAQ * 5 + PERSONAL[:2], False),
        (FAQ * 5 + PERSONAL, True),
        ([("Is the trip booked?", "Yes, QX7K2P is confirmed.")] * 5, True),
    ],
)
def test_a_table_is_a_support_log_if_many_answers_are_personal(rows, is_support_log):
    survey = answers.Survey()
    for row in rows:
        survey.add(*row)
    assert survey.is_support_log() == is_support_log
