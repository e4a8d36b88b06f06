"""The options of `rewrite`."""

from dataclasses import dataclass

from ctrl_ft.settings.config.loading import Loading
from ctrl_ft.settings.config.sampling import Sampling
from ctrl_ft.settings.config.table import Table
from ctrl_ft.settings.options import option


@dataclass(frozen=True, kw_only=True)
class Rewording(Sampling):
    max_tokens: int = option(256, "The most tokens in a rewritten sentence.", low=1)
    temperature: float = option(0.0, "Higher is more varied. 0 is greedy.", low=0, high=1000)
    guidance: float = option(1.0, "How hard to lean towards the code. 1 is off.", low=0, high=100)
    seed: int | None = option(0, "Fixes the draws of a rewrite that is tried again.", low=-(2**31))


@dataclass(frozen=True, kw_only=True)
class Rewrite(Rewording, Table, Loading):
    control_code: str | None = option(None, "The code to rewrite under, or several such as formal+short.")
    text: str | None = option(None, "The text to rewrite, in place of a table. - is standard input.")
