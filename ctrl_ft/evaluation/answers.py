"""The answer to one question of the report."""

from dataclasses import dataclass
from typing import Literal

from ctrl_ft.evaluation.advice import Advice

# "Cannot tell" is for a test that had too little to go on, and "Not tested" for one that could not be run.
Verdict = Literal["Yes", "Partly", "No", "Cannot tell", "Not tested"]
Finding = Literal["yes", "no", "cannot tell"]  # Of a test for a leak.
News = Literal["good", "mixed", "bad", "unknown"]


@dataclass(frozen=True)
class Answer:
    question: str
    verdict: Verdict | None  # None if the question is not one of yes or no.
    news: News  # "Yes" is good news of steering, and bad news of copying.
    text: str
    gist: str = ""  # The finding in a short sentence, for the answers that open the report.
    advice: tuple[Advice, ...] = ()

    def __str__(self) -> str:
        return f"{self.verdict}. {self.text}" if self.verdict else self.text


def news_of(verdict: Verdict, hoped_for: Verdict = "Yes") -> News:
    if verdict in ("Cannot tell", "Not tested"):
        return "unknown"
    if verdict == "Partly":
        return "mixed"
    return "good" if verdict == hoped_for else "bad"
