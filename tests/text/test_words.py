import pytest

from ctrl_ft import api
from ctrl_ft.text import variety, words


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Don’t stop, it's 5!", "Don’t stop it's 5"),
        ("मुझे काम मिला।", "मुझे काम मिला"),
        ("今天iPhone很好，３个", "今 天 iPhone 很 好 ３ 个"),
        ("ข้าวมา", "ข้ า ว ม า"),
        ("می\u200cروم خانه", "می\u200cروم خانه"),
        ("공원에 갔다", "공원에 갔다"),
    ],
)
def test_words_in_any_script(text, expected):
    assert words.split(text) == expected.split()


def test_texts_are_equal_but_for_case_punctuation_spacing_and_the_form_of_digits():
    assert words.letters("Cafe\u0301,  No. ۱۲!") == words.letters("CAFÉ no １2") == "caféno12"


def test_rows_that_differ_in_their_vowel_and_tone_marks_are_no_twins(tmp_path, capsys):
    train, held = ["दाल अच्छी है", "मुझे काम मिला", "ข้าวมาแล้ว"], ["दिल अच्छा है", "मुझे कम मिला", "ข่าวมาแล้ว"]
    for name, rows, warning in (("other", held, False), ("twin", [*held, "मुझे काम मिला!"], True)):
        inputs = {"input": {"a": api.Texts(train)}, "validation_input": {"a": api.Texts(rows)}}
        api.build_records(**inputs, model="scratch", output=tmp_path / name)
        log = capsys.readouterr().err
        assert ("passages of" in log, "1 passages of" in log) == (warning, warning)


def test_repetition_shows_in_a_script_without_spaces():
    assert variety.within_each(["今天的米饭很香"]) == 1
    assert variety.within_each(["很香很香很香很香很"]) == 2 / 8
