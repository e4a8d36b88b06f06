"""The options of `synthesize`."""

from dataclasses import dataclass

from ctrl_ft.settings.config.loading import Loading
from ctrl_ft.settings.config.sampling import Sampling
from ctrl_ft.settings.options import option


@dataclass(frozen=True, kw_only=True)
class Synthesize(Sampling, Loading):
    rows: int | None = option(None, "The number of rows to make.", low=1)
    output: str | None = option(None, "The table to write: .jsonl, .csv, .tsv, .parquet or .xlsx.")
    control_code: str | None = option(
        None, "What to make, with shares, as in yelp+negative:3,imdb:1. Default: all evenly."
    )
    records: tuple[str, ...] = option((), "Records that the model was trained on, if not in its run. Repeatable.")
    allow_unchecked: bool = option(
        False, "Write rows even if some training text cannot be found to check them against."
    )
    max_tokens: int = option(512, "The most tokens in a row. A text that has not ended by then is rejected.", low=1)
    temperature: float = option(0.9, "Higher is more varied. 0 is greedy.", low=0, high=1000)
    top_k: int = option(0, "Draw from this many likeliest tokens. 0 is off.", low=0)
    min_p: float | None = option(
        0.005, "Draw only tokens at least this share as likely as the likeliest.", low=0, high=1
    )
    guidance: float | None = option(
        None,
        "How hard to lean towards the code. 1 is off. Default: off, or up to 2 for a code that needs it.",
        low=0,
        high=100,
    )
    plausibility: float = option(
        0.002, "Guide only among tokens at least this share as likely as the likeliest.", low=0, high=1
    )
