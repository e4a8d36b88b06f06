"""Plain words for whatever in the figures is off."""

import collections
from collections.abc import Iterator, Sequence

from ctrl_ft.evaluation.answers import STEERS, steering
from ctrl_ft.evaluation.combinations import SEEN, UNSEEN
from ctrl_ft.evaluation.figures import Figures

_FEW_TOKENS = 10_000
_FADED = 1.03  # A loss may rise by this factor without a word.


def _real_accuracy_between(figures: Figures, first: int, second: int) -> float:
    """On real text, of two codes against each other. A judge that cannot tell them apart may always name the same."""
    if not figures.real.control:
        return 1.0
    (a, b), (c, d) = ([figures.real.control.confusion[row][at] for at in (first, second)] for row in (first, second))
    return (a / (a + b) + d / (c + d)) / 2 if a + b and c + d else 1.0


def _about_steering(figures: Figures) -> Iterator[str]:
    names, judged = list(figures.codes), figures.guided.control
    verdict = steering(figures)
    if verdict == "not measured":
        yield "With one code there is nothing to tell it from, so control accuracy is not measured."
    if judged is None:
        return
    sizes = collections.Counter(code.column for code in figures.codes.values())
    for index, (name, code) in enumerate(figures.codes.items()):
        accuracy, row = judged.of_code(index) or 0, judged.confusion[index]
        if code.same_text_as:
            yield f"{name} has the same text as {code.same_text_as}, so no model can tell them apart. Check --input."
        if code.same_text_as or accuracy >= STEERS or verdict not in ("no", "partly"):
            continue
        rival = max((other for other in range(len(names)) if other != index), key=row.__getitem__)
        if _real_accuracy_between(figures, index, rival) < 0.75:
            cause = (
                f"even its real text is hard to tell from that of {names[rival]}. Check the labels, or merge the two"
            )
        elif 0 < code.train_tokens < _FEW_TOKENS:
            cause = f"it has only {code.train_tokens:,} tokens. Give it more text"
        else:
            cause = f"its samples pass for {names[rival]}. Train for more --steps"
        is_weak = verdict == "partly" and accuracy >= (1 + 1 / sizes[code.column]) / 2
        finding = "steers weakly" if is_weak else "does not steer"
        yield f"{name} {finding} ({accuracy:.0%}): {cause}."


def _about_fluency(samples: float, real: float) -> Iterator[str]:
    found = f"than real text (perplexity {samples:,.0f} against {real:,.0f})"
    if samples > 1.5 * real:
        yield f"Samples are much less fluent {found}. Lower --guidance or --temperature, or train longer."
    elif samples < 0.4 * real:
        yield f"Samples are much more predictable {found}. For bolder ones, raise --temperature or pass --top_k 0."


def advise(figures: Figures) -> list[str]:
    advice = list(_about_steering(figures))
    seen, unseen = map(figures.combinations.get, (SEEN, UNSEEN))
    if seen and unseen and unseen.high < seen.low:
        advice.append(
            f"Combinations that training never held steer less well: {unseen.all_correct:.0%} have every code right, "
            f"against {seen.all_correct:.0%}. Add some rows of them, or generate with more --guidance."
        )
    for name, code in figures.codes.items():
        if code.perplexity is None:
            advice.append(f"{name} has no held-out text, so its perplexity is not measured. Give it more text.")
        elif code.is_earlier:
            if code.perplexity_before and code.perplexity > code.perplexity_before**_FADED:
                change = f"from {code.perplexity_before:,.1f} to {code.perplexity:,.1f}"
                advice.append(f"The last run had no text of {name}, whose perplexity rose {change}. Raise --replay.")
        elif code.perplexity_before and code.perplexity > code.perplexity_before:
            advice.append(f"Tuning made {name} worse on held-out text. Use fewer --steps or a lower --learning_rate.")
    real, guided = figures.real, figures.guided
    if figures.copying and figures.copying.copies:
        advice.append("The model copies its training text. Use fewer --steps or more text before you share it.")
    if guided.distinct_pairs and guided.distinct_pairs < (real.distinct_pairs or 1) - 0.1:
        advice.append("Samples repeat themselves more than real text does. Lower --guidance, or pass --penalty 1.2.")
    if guided.fluency and real.fluency:
        advice += _about_fluency(guided.fluency, real.fluency)
    if figures.codes_left_out:
        advice.append(f"{figures.codes_left_out} smaller codes were left out. Raise --max_codes to judge them.")
    return advice


def about_comparing(models: Sequence[Figures]) -> list[str]:
    sizes = {tuple((name, code.scored_bytes) for name, code in figures.codes.items()) for figures in models}
    return (
        ["Each model was scored on its own held-out text. Pass --input to score all on one."] if len(sizes) > 1 else []
    )
