"""Whole rows and documents: JSON stays valid, and each identifier has one fake value."""

import json
import re

import pytest

from ctrl_ft.data.reading.passages import Passage, cut
from ctrl_ft.data.records.privacy import Anonymizer
from ctrl_ft.tokenizers import conversation

CARD = 5555555555554444
PHONE = 2125550187


def in_a_document(text):
    passages = [Passage("", (), *piece) for piece in cut(iter([text]))]
    return "".join(passage.text for passage in Anonymizer()(passages))


def in_a_chat(*messages):
    chat = conversation.read(messages)
    (passage,) = Anonymizer()([Passage("", (), chat.text, conversation=chat)])
    return passage.conversation.messages


def said(role, content):
    return {"role": role, "content": content}


def call(**arguments):
    return {"role": "assistant", "tool_calls": [{"name": "act", "arguments": json.dumps(arguments)}]}


def test_a_json_number_in_a_call_stays_a_number_and_has_the_digits_of_the_question():
    asked, called = in_a_chat(said("user", f"Bill {CARD}, ring 212-555-0187"), call(pay=CARD, to=[PHONE], count=2))
    card, phone = (int(each.replace("-", "")) for each in re.findall(r"[\d-]+", asked["content"]))
    assert called["tool_calls"][0]["function"]["arguments"] == {"pay": card, "to": [phone], "count": 2}
    assert not {card, phone} & {CARD, PHONE}


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_a_result_stays_valid_json_however_deep_it_is_nested_and_the_answer_follows_it(depth):
    result = {"note": "Yours,\nrené@sea.org\t212-555-0188", "mobileNumber": PHONE, "order_id": 4111111111111111}
    for _ in range(depth):
        result = json.dumps(result, indent=1)
    _, tool, answer = in_a_chat(
        said("user", "Who?"), said("tool", result), said("assistant", f"rené@sea.org 212-555-0188 {PHONE}")
    )
    result = tool["content"]
    for _ in range(depth):
        result = json.loads(result)
    address, first, second = answer["content"].split()
    assert result == {"note": f"Yours,\n{address}\t{first}", "mobileNumber": int(second), "order_id": 4111111111111111}
    assert not re.search("sea|555", answer["content"])


@pytest.mark.parametrize("indent", [None, 4])
def test_a_long_json_text_stays_valid_and_changes_only_in_its_identifiers(indent):
    rows = [{"id": n, "phones": [PHONE + n], "tel": float(PHONE + n), "card": CARD, "sum": 2.5} for n in range(60)]
    replaced = json.loads(in_a_document(json.dumps(rows, indent=indent)))
    for old, new in zip(rows, replaced, strict=True):
        assert new["phones"] == [new["tel"]] != old["phones"]
        assert new["card"] == replaced[0]["card"] != CARD
        assert (new["id"], new["sum"]) == (old["id"], 2.5)


def test_a_card_number_that_only_an_answer_has_is_replaced():
    answer = f"Use {CARD}, or ask help@shop.example."
    (pair,) = Anonymizer()([Passage("", (), answer, prompt="How do I pay?")])
    _, called, chatted = in_a_chat(said("user", "How do I pay?"), call(card=CARD), said("assistant", answer))
    fake = called["tool_calls"][0]["function"]["arguments"]["card"]
    assert pair.text == chatted["content"] == f"Use {fake}, or ask help@shop.example."
    assert fake != CARD


def test_a_number_is_replaced_before_the_turn_or_the_passage_that_shows_what_it_is():
    asked, answer = in_a_chat(said("user", f"Try {PHONE}"), said("assistant", f"I will call {PHONE}"))
    assert asked["content"].split()[-1] == answer["content"].split()[-1] != str(PHONE)
    document = in_a_document(f"Try {PHONE}.\n\n" + "Words and more words.\n\n" * 50 + f"Call {PHONE}.")
    first, second = re.findall(r"\d+", document)
    assert first == second != str(PHONE)


def answers_after(pairs):
    return [each.text for each in Anonymizer()(Passage("", (), answer, prompt=prompt) for prompt, answer in pairs)]


def test_an_identifier_that_only_an_answer_gives_stays_if_it_is_a_fact_and_is_listed(capsys):
    faq = [("How do I pay?", "Pay into DE89 3704 0044 0532 0130 00, or call 020 7946 0958.")]
    faq += [("Are you open?", "We are.")] * 20
    anonymizer = Anonymizer()
    first, *_ = anonymizer(Passage("", (), answer, prompt=prompt) for prompt, answer in faq)
    anonymizer.report()
    assert first.text == faq[0][1]
    assert "are learned: DE89 3704 0044 0532 0130 00, 020 7946 0958." in capsys.readouterr().err


def test_an_answer_to_one_person_keeps_only_the_identifiers_that_many_answers_give():
    log = [("Any news?", f"Hi Ada, we mailed ada{row}@sea.org. Our desk is help@shop.org.") for row in range(300)]
    log.append(("Where is my refund?", "It went to DE89 3704 0044 0532 0130 00."))
    *greeted, refund = answers_after(log)
    assert all("help@shop.org" in answer and "sea.org" not in answer for answer in greeted)
    assert "0532" not in refund


def test_a_number_that_only_a_call_has_is_no_fact():
    _, called = in_a_chat(said("user", "Text my sister"), call(phone=PHONE))
    assert called["tool_calls"][0]["function"]["arguments"]["phone"] != PHONE
