"""How many rows each condition gets."""

import collections
import itertools

from ctrl_ft.control.codes import Blend, Codes
from ctrl_ft.control.conditions import Condition, combinations
from ctrl_ft.messages.errors import InputError


def quotas(codes: Codes, asked: Blend, rows: int, tuned: list[str]) -> collections.Counter[Condition]:
    """A column that a condition leaves open is filled evenly, so that every row has all its labels."""
    shares = codes.weights(asked) or ({(): 1.0} if codes.columns else {(name,): 1.0 for name in tuned})
    if min(shares.values()) <= 0:
        raise InputError("For synthesize, --control_code gives shares, such as yelp:3,imdb:1. Each must be over 0.")
    ends = [round(rows * share / sum(shares.values())) for share in itertools.accumulate(shares.values())]
    wanted: collections.Counter[Condition] = collections.Counter()
    for condition, (start, end) in zip(shares, itertools.pairwise([0, *ends]), strict=True):
        given = set(map(codes.column_of.get, condition))
        open_ = [] if None in given else [column.codes for name, column in codes.columns.items() if name not in given]
        fillings = itertools.cycle(combinations(list(filter(None, open_))))
        wanted.update(codes.ordered([*condition, *rest]) for rest in itertools.islice(fillings, end - start))
    return wanted
