"""Whether the codes steer, judged on made-up samples."""

import itertools
import random
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctrl_ft.evaluation import steering
from ctrl_ft.evaluation.judge import Judge, Score
from ctrl_ft.evaluation.rates import Rate
from ctrl_ft.evaluation.trial import Trial
from ctrl_ft.labelling.encoder_files import open_encoder
from ctrl_ft.labelling.fitting import Views
from ctrl_ft.settings import config
from tests.evaluation.made_up import as_samples, real_text
from tests.labelling.encoders import write_encoder
from tests.support import random_model, with_codes

TOPICS = {"food": "soup bread steak salad".split(), "tech": "phone router laptop cable".split()}
FILLERS = "so very quite was is the a this that now then here".split()


def sentence(rng, topic, fillers=4):
    return " ".join([rng.choice(TOPICS[topic]), *rng.choices(FILLERS, k=fillers)])


def judged(text, write):
    """The answers for a model whose sample of a code is `write(code)`."""
    model = with_codes(random_model(layers=1, with_codes=False), text.lineage.records[0], 1)
    trial = Trial.of(model, text, config.Evaluate())
    values = {code: value for codes in model.codes.numbers.values() for value, code in codes.items()}
    with tempfile.TemporaryDirectory() as folder:
        encoder = open_encoder(str(write_encoder(Path(folder), [*FILLERS, *TOPICS["food"], *TOPICS["tech"]])), True)
    judge = Judge(trial.for_the_judge, list(trial.competing.values()), values, Views(encoder, None))
    samples = [sample for code in trial.cues for sample in as_samples([write(code) for _ in range(24)], code)]
    return trial, steering.answers(steering.measure(judge, trial, samples, values), {}, [])


@pytest.mark.parametrize("levels", [2, 5])
def test_a_column_of_random_numbers_does_not_steer_even_if_its_rows_are_recited(tmp_path, levels):
    rng, rows = random.Random(0), []
    for topic in rng.choices(list(TOPICS), k=900):
        size = rng.choice([2, 6, 10])
        rows.append({"text": sentence(rng, topic, size), "topic": topic, "luck": rng.randrange(levels), "size": size})

    def recite(code):
        column, _, value = code.rpartition("=")
        return rng.choice([row["text"] for row in rows if str(row[column or "topic"]) == value])

    trial, answers = judged(real_text(tmp_path, rows, code_column="topic", number_column=["luck", "size"]), recite)
    assert {answer.question: answer.verdict for answer in answers} == {
        "Do the codes steer?": "Partly",
        "Does topic steer?": "Yes",
        "Does luck steer?": "No",
        "Does size steer?": "Yes",
    }
    assert "The column luck does not steer." in answers[0].text
    assert trial.competing["size"] == ["size=2", "size=6", "size=10"]


@pytest.mark.parametrize("repeats", [1, 6])
def test_rows_that_share_a_long_opening_are_judged_whole(tmp_path, repeats):
    rng, opening = random.Random(0), "Thank you for writing to our support team this week. " * repeats
    rows = [{"text": opening + sentence(rng, topic), "code": topic} for topic in list(TOPICS) * 30]
    trial, (answer,) = judged(real_text(tmp_path, rows), lambda code: opening + sentence(rng, code))
    assert trial.sampling.max_tokens > max(len(row["text"]) for row in rows)
    assert (answer.verdict, answer.advice) == ("Yes", ())


def column(rights, count, real=1.0, real_texts=300):
    by_code = {
        name: steering.CodeSteering(Rate(right, count), other, False, False)
        for (name, other), right in zip(itertools.permutations("AB"), rights, strict=True)
    }
    samples = Score.of(sum(rights) / (2 * count), 0.5, 2 * count)
    return steering.Column(None, ["A", "B"], False, samples, Score.of(real, 0.5, real_texts), 0, by_code, {})


def test_a_few_real_texts_that_the_judge_gets_wrong_do_not_lower_the_bar():
    assert column((27, 27), 40, real=0.0, real_texts=2).verdict == "Partly"


@pytest.mark.parametrize(
    ("rights", "count", "real", "verdict"),
    [
        ((8, 6), 8, 1.0, "Yes"),
        ((24, 15), 24, 1.0, "Partly"),
        ((18, 18), 24, 1.0, "Partly"),
        ((18, 18), 24, 0.68, "Yes"),
        ((13, 12), 24, 1.0, "No"),
        ((4, 4), 4, 1.0, "Cannot tell"),
    ],
)
def test_samples_are_held_to_what_real_text_scores(rights, count, real, verdict):
    assert column(rights, count, real).verdict == verdict


def test_a_score_that_rests_on_an_overused_word_is_no_clean_yes():
    (answer,) = steering.answers([column((24, 24), 24, real=0.7)], {}, overused=["A"])
    assert (answer.verdict, answer.news) == ("Partly", "mixed")
    assert "real text gets 70%" in answer.text


@given(st.integers(0, 20), st.integers(0, 20), st.integers(1, 20))
def test_there_is_advice_unless_the_codes_steer(first, second, count):
    (answer,) = steering.answers([column((min(first, count), min(second, count)), count)], {}, [])
    assert f"of {2 * count} samples" in answer.text
    assert bool(answer.advice) == (answer.verdict != "Yes")
