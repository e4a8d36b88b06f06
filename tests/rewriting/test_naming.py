import pytest

from ctrl_ft.rewriting import naming


@pytest.mark.parametrize("name", ["0", "1", "B", "label_1", "-1"])
def test_a_number_or_a_letter_tells_nothing(name):
    assert not naming.is_telling(name)


@pytest.mark.parametrize("name", ["sad", "old English", "höflich"])
def test_words_tell(name):
    assert naming.is_telling(name)


def test_typical_words_are_those_that_the_others_lack_however_few_the_others_are():
    old = ["Thou art late.", "Thou hast the key.", "Thou art at the gate."] * 20
    new = ["You are late at the gate.", "You have the key."]
    assert naming.typical_words(old, new)[:2] == ["thou", "art"]
    assert naming.typical_words(new, old)[0] == "you"
