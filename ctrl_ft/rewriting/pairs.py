"""Windows in which each text is followed by its rewrite."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ctrl_ft.control.conditions import Condition
from ctrl_ft.data.windows.packing import Windows
from ctrl_ft.data.windows.window import Batch
from ctrl_ft.tokenizers import conversation
from ctrl_ft.tokenizers.layout import Layout

_TRIES = 12  # Pairs that may turn out too long for what is left of a window.


class Pair(NamedTuple):
    """A training example: a text, the codes that are asked for, and the text rewritten under them."""

    source: str
    codes: Condition
    rewrite: str


def window_of(windows: Windows, layout: Layout, pairs: Iterable[Pair]) -> Batch:
    """One training row, with as many of the pairs as fit whole."""
    window = windows.new_window()
    misses = 0
    for source, codes, rewrite in pairs:
        ((ids, prompts),) = layout.examples(conversation.of(source, rewrite))
        ((_, start),) = prompts  # The rewrite starts where the prompt ends.
        prefix = windows.codes.window(codes)
        text = np.array(ids, np.int32)
        scored = np.arange(len(ids)) >= start
        if window.room(prefix, text, scored) < len(ids):
            if misses == _TRIES:
                break
            misses += 1
            continue
        places = window.add(prefix, text, scored)
        if windows.withholder:
            window.row.withheld[places[windows.withholder.mask(text, scored)]] = True
    return window.row
