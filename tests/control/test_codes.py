import pytest

from ctrl_ft.control.codes import Codes
from ctrl_ft.control.conditions import Column
from ctrl_ft.control.guidance import mixture
from ctrl_ft.messages.errors import InputError
from ctrl_ft.settings import config

CODES = Codes().with_new_codes(["Moby", "Austen", "Café", "a,b:1"], start=(9,), first_id=10, count=2)


def test_new_codes_get_ids_of_their_own_and_old_ones_keep_theirs():
    assert CODES.window(None, [1]) == [9, 10, 11, 1]
    assert CODES.window("Austen", [1]) == [9, 14, 15, 1]
    more = CODES.with_new_codes(["Austen", "Legal"], start=(9,), first_id=20, count=1)
    assert more.prefixes == {**CODES.prefixes, "Legal": (9, 20)}
    assert more.no_code == CODES.no_code


@pytest.mark.parametrize(
    ("blend", "guidance", "expected"),
    [
        ("Moby", 1, {"Moby": 1}),
        ("Moby", 2, {"Moby": 2, None: -1}),
        ("Moby:0.75, Austen:0.25", 1, {"Moby": 0.75, "Austen": 0.25}),
        ("Moby,Austen", 1, {"Moby": 0.5, "Austen": 0.5}),
        ("Moby:1,Austen:-0.5", 2, {"Moby": 2, "Austen": -1}),
        ("Moby:-1", 1, {"Moby": -1, None: 2}),
        ({"Cafe\u0301": 1}, 1, {"Café": 1}),
        ("a,b:1", 1, {"a,b:1": 1}),
        (None, 3, {None: 1}),
    ],
)
def test_blends_and_guidance_weigh_the_codes(blend, guidance, expected):
    weights = mixture(CODES.weights(blend), guidance, CODES.baseline)
    assert {next(iter(condition), None): own.guided for condition, own in weights.items() if own.guided} == expected
    assert guidance <= 1 or sum(own.plain for own in weights.values()) == pytest.approx(1)


@pytest.mark.parametrize(
    ("blend", "hint"), [("moby", "Did you mean Moby"), ("Moby:x", "not a number"), ("Moby:nan", "number")]
)
def test_a_wrong_code_is_explained(blend, hint):
    with pytest.raises(InputError, match=hint):
        CODES.weights(blend)


def test_a_number_finds_the_code_that_spells_it():
    codes = Codes().with_new_codes(["5", "2.0", "4.5"], (), 10, 1)
    found = [codes.weights(given) for given in (5, 5.0, "5.0", {5: 1}, 2, 4.5)]
    assert [name for ((name,),) in found] == ["5", "5", "5", "5", "2.0", "4.5"]
    assert config.Generate(control_code=5).control_code == "5"


@pytest.mark.parametrize(
    ("blend", "expected"),
    [
        ("Poe, E.:0.25,Poe:0.75", {("Poe, E.",): 0.25, ("Poe",): 0.75}),
        ("Poe, Poe,  E.", {("Poe",): 0.5, ("Poe, E.",): 0.5}),
        ("Poe,re: a,b", {("Poe",): 0.5, ("re: a,b",): 0.5}),
        ("re: a,b+cost, net=1.5", {("re: a,b", "cost, net=1"): 0.75, ("re: a,b", "cost, net=3"): 0.25}),
        ("cost, net=3+Poe, E.:2,Poe:-1", {("Poe, E.", "cost, net=3"): 2, ("Poe",): -1}),
    ],
)
def test_names_with_commas_can_be_blended_and_joined(blend, expected):
    columns = {
        "by": Column(("Poe", "Poe, E.", "re: a,b")),
        "cost, net": Column(("cost, net=1", "cost, net=3"), 1, (1, 3)),
    }
    names = [code for column in columns.values() for code in column.codes]
    assert Codes().with_new_codes(names, (), 10, 1).with_columns(columns).weights(blend) == expected
