import collections
import json
import math

import numpy as np
import pytest

from ctrl_ft import api
from ctrl_ft.control.codes import Codes
from ctrl_ft.data.records.store import Records
from ctrl_ft.data.windows.packing import Windows
from ctrl_ft.settings.spec import Recipe
from ctrl_ft.tokenizers.huggingface import HuggingFaceTokenizer
from tests.support import TINY, WORDS, metrics, prose, random_model, resolved_run, texts_in, with_codes

CODES = Codes().with_new_codes(["A", "B"], start=(256,), first_id=257, count=1)


def windows_of(tmp_path, rows, length, prompt_column=None, boundary_emphasis=0, **settings):
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = {"model": "scratch", "validation_fraction": 0, "prompt_column": prompt_column}
    api.build_records(input=tmp_path / "t.jsonl", output=tmp_path / "r", **options)
    return Windows(
        Records(tmp_path / "r"),
        CODES,
        HuggingFaceTokenizer.of_bytes(),
        resolved_run(sequence_len=length, **{"no_code_share": 0} | settings).data,
        Recipe(boundary_emphasis=boundary_emphasis),
    )


def counted(row):
    return row.targets[row.weights > 0].tolist()


def test_one_pass_holds_every_token_once_and_any_row_can_be_made_alone(tmp_path):
    text = prose(WORDS["Sea"], 10)
    windows = windows_of(tmp_path, [{"text": text, "code": "A"}], 21)
    count = math.ceil((len(text) + 1) / 20)
    rows = windows.training_rows(range(count))
    assert sorted(token for row in rows for token in counted(row)) == sorted([*text.encode(), 256])
    assert all(row.ids[:2].tolist() == CODES.window("A") for row in rows)
    assert windows.passes(count) == {"A": 1}
    assert counted(windows.training_rows([17])[0]) == counted(rows[17]) != list(text.encode()[340:360])


def test_short_documents_are_packed_whole_and_only_completions_count(tmp_path):
    rows = [{"ask": f"{n}+{n}=", "text": str(2 * n), "code": "A"} for n in range(10, 40)]
    for row in windows_of(tmp_path, rows, 32, prompt_column="ask").training_rows(range(8)):
        texts = [row.ids[places].tolist() for places in texts_in(row) if row.weights[places].any()]
        assert all(text[:2] == CODES.window("A") for text in texts)
        asked = [int(bytes(text[2:4])) for text in texts]
        assert counted(row) == [token for n in asked for token in (*str(2 * n).encode(), 256)]
        assert len(asked) >= 3


@pytest.mark.parametrize(("balance", "share"), [(1, 0.5), (0.75, 0.24), (0, 0.015)])
def test_a_corpus_a_hundredth_the_size_still_gets_its_turns(tmp_path, balance, share):
    rows = [{"text": "a " * 200, "code": "A"}, {"text": "b " * 20_000, "code": "B"}]
    drawn = windows_of(tmp_path, rows, 16, balance=balance, no_code_share=0.1).training_rows(range(1000))
    texts, labels = (
        collections.Counter(map(key, drawn)) for key in (lambda r: ord("a") in r.targets, lambda r: r.ids[1])
    )
    assert texts[True] / 1000 == pytest.approx(share, abs=0.02)
    assert labels[CODES.no_code[1]] / 1000 == pytest.approx(0.1, abs=0.03)


def test_a_codes_own_tokens_weigh_more_than_shared_ones(tmp_path):
    rows = [{"text": "a " * 2000, "code": "A"}, {"text": "b " * 2000, "code": "B"}]
    for row in windows_of(tmp_path, rows, 16, contrast=0.5).training_rows(range(4)):
        weights, targets = row.weights[2:], row.targets[2:]  # After the code and the first token.
        np.testing.assert_allclose(weights[targets == ord(" ")], 1, atol=0.01)
        np.testing.assert_allclose(weights[targets > ord(" ")], 2**0.5, atol=0.01)


def test_only_the_start_of_a_document_teaches_how_to_begin(tmp_path):
    rows = windows_of(tmp_path, [{"text": "Z" + "a" * 99, "code": "A"}], 21).training_rows(range(6))
    assert [row.targets[1] for row in rows if row.weights[1] > 0.01] == [ord("Z")]


def test_a_step_with_nothing_to_count_is_no_nan(tmp_path):
    (tmp_path / "t.jsonl").write_text(json.dumps({"ask": "long prompt " * 20, "text": "ok", "code": "A"}))
    options = {"input": tmp_path / "t.jsonl", "prompt_column": "ask", "steps": 18, "batch_size": 1}
    losses = metrics(api.train(**TINY | options, output=tmp_path / "run"))
    assert 0 in losses
    assert np.isfinite(losses).all()
    assert max(losses) > 1


@pytest.mark.parametrize(("stop", "no_code_share", "expected"), [(".", 0, 0.5), (".", 0.9, 0.5), ("", 0, 0)])
def test_a_competing_sentence_comes_before_some_texts_and_counts_in_no_loss(tmp_path, stop, no_code_share, expected):
    texts = {"A": f"so good{stop}", "B": f"too bad{stop}"}
    rows = [{"text": f"{n} {text}", "code": code} for code, text in texts.items() for n in range(10, 60)]
    crossed = []
    for row in windows_of(tmp_path, rows, 26, crossover=0.5, no_code_share=no_code_share).training_rows(range(80)):
        read, learned = (bytes(id for id in ids if id < 256).decode() for ids in (row.ids.tolist(), counted(row)))
        (own,) = (text for text in texts.values() if text in learned)
        crossed.append(not read[3:].startswith(own))
    assert np.mean(crossed) == pytest.approx(expected, rel=0.3)


@pytest.mark.parametrize(("crossover", "weight"), [(0.25, 5), (0, 1)])
def test_with_crossover_the_tokens_that_end_a_row_or_go_on_weigh_more(tmp_path, crossover, weight):
    rows = [{"text": f"{n} {text}", "code": code} for code, text in {"A": "ok.", "B": "no."}.items() for n in range(99)]
    junctions = 0
    windows = windows_of(tmp_path, rows, 32, boundary_emphasis=16, crossover=crossover, contrast=0)
    for row in windows.training_rows(range(12)):
        goes_on = (row.ids == ord(".")) & (row.targets == ord(" "))
        is_boundary = goes_on | (row.targets == 256)
        assert set(row.weights[is_boundary]) == {weight}
        assert set(row.weights[~is_boundary]) == {0, 1}
        junctions += goes_on.sum()
    assert bool(junctions) == bool(crossover)


@pytest.mark.parametrize(("opening", "between"), [("¿", " "), ("é", " "), ("好", "")])
def test_a_crossed_row_is_parted_from_the_sentence_before_it_as_its_script_has_it(tmp_path, opening, between):
    rows = [{"text": f"{opening}{n}{code}.", "code": code} for code in "AB" for n in range(10, 60)]
    drawn = windows_of(tmp_path, rows, 32, crossover=0.9).training_rows(range(9))
    read = [bytes(id for id in row.ids[texts_in(row)[0]].tolist() if id < 256).decode() for row in drawn]
    assert {text.split(".")[1].partition(opening)[0] for text in read if text.count(".") == 2} == {between}


def test_rows_with_the_same_codes_lie_together_and_share_them(tmp_path):
    rows = [{"text": f"row {n}", "size": "ab"[n % 2], "kind": "cde"[n % 3]} for n in range(100, 400)]
    api.build_records(input=rows, model="scratch", code_column=["size", "kind"], output=tmp_path / "r")
    records = Records(tmp_path / "r")
    assert sorted(bytes(r.tokens[:-1].tolist()) for s in ("train", "validation") for r in records.each(s)) == [
        row["text"].encode() for row in rows
    ]
    model = with_codes(random_model(with_codes=False), records, 6)
    spec = resolved_run(sequence_len=128).data
    windows = Windows(records, model.codes, model.tokenizer, spec, Recipe())
    drawn = windows.training_rows(range(windows.rows_in_an_epoch))
    # With a copy of its 13 code tokens, a row of 8 would leave 40% of a window to count.
    assert np.mean([row.weights > 0 for row in drawn]) > 0.8
    assert sum(len(counted(row)) for row in drawn) == pytest.approx(records.manifest["train_tokens"], rel=0.1)


@pytest.mark.parametrize(("documents", "is_faint"), [(1, False), (40, True)])
def test_a_windows_first_token_counts_unless_documents_begin_often(tmp_path, documents, is_faint):
    rows = [{"text": prose(WORDS["Sea"], 40 // documents, seed), "code": "A"} for seed in range(documents)]
    firsts = [row.weights[1] for row in windows_of(tmp_path, rows, 32, contrast=0).training_rows(range(30))]
    assert np.median(firsts) == pytest.approx(1e-3 if is_faint else 1)
