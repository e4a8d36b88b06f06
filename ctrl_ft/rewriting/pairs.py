"""Windows in which each text is followed by its rewrite."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ctrl_ft.control.conditions import Condition
from ctrl_ft.data.windows.packing import Windows
from ctrl_ft.data.windows.window import Batch
from ctrl_ft.tokenizers import conversation
from ctrl_ft.tokenizers.layout import Layout

_TRIES = 12  # To fill what is left of a window.


class Pair(NamedTuple):
    source: str
    codes: Condition  # That are asked for.
    rewrite: str


def window_of(windows: Windows, layout: Layout, pairs: Iterable[Pair], edit_weight: float) -> Batch:
    """As many as fit whole. A token is a copy if it follows the same token in the source as it does in the rewrite."""
    window, misses = windows.new_window(), itertools.count()
    for source, codes, rewrite in pairs:
        ((ids, ((_, start),)),) = layout.examples(conversation.of(source, rewrite))
        prefix, text, scored = windows.codes.window(codes), np.array(ids, np.int32), np.arange(len(ids)) >= start
        if window.room(prefix, text, scored) < len(ids):
            if next(misses) == _TRIES:
                break
            continue
        copies = set(itertools.pairwise([None, *ids[:start]]))
        weights = [1 if pair in copies else edit_weight for pair in itertools.pairwise([None, *ids[start:-1]])]
        places = window.add(prefix, text, scored)
        window.row.weights[places[start:]] = [*weights, 1]
        if windows.withholder:
            window.row.withheld[places[windows.withholder.mask(text, scored)]] = True
    return window.row
