"""Plain words for whatever in the figures is off."""

import collections
from collections.abc import Iterator, Sequence

from ctrl_ft.evaluation.combinations import SEEN, UNSEEN
from ctrl_ft.evaluation.figures import Figures

_FEW_TOKENS = 10_000


def _about_steering(figures: Figures) -> Iterator[str]:
    names, judged, real = list(figures.codes), figures.guided.control, figures.real.control
    if judged is None:
        yield "With one code there is nothing to tell it from, so control accuracy is not measured."
        return
    sizes = collections.Counter(code.column for code in figures.codes.values())
    chance = len(sizes) / len(names)
    if judged.low <= chance:
        yield f"The codes do not steer: {judged.accuracy:.0%} of samples match their code, and chance is {chance:.0%}."
    for index, (name, code) in enumerate(figures.codes.items()):
        accuracy, on_real = judged.of_code(index) or 0, real.of_code(index) if real else None
        if accuracy >= 0.8:
            continue
        row = judged.confusion[index]
        rival = names[max((i for i in range(len(names)) if i != index), key=row.__getitem__)]
        if 0 < code.train_tokens < _FEW_TOKENS:
            cause = f"it has only {code.train_tokens:,} tokens. Give it more text"
        elif on_real is not None and on_real < 0.75:
            cause = f"even its real text is hard to tell from that of {rival}. Check the labels, or merge the two"
        else:
            cause = f"its samples pass for {rival}. Train for more --steps, or generate with more --guidance"
        finding = "does not steer" if accuracy < (1 + 1 / sizes[code.column]) / 2 else "steers weakly"
        yield f"{name} {finding} ({accuracy:.0%}): {cause}."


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
        elif code.is_earlier and code.perplexity_before and code.perplexity > code.perplexity_before:
            change = f"from {code.perplexity_before:,.1f} to {code.perplexity:,.1f}"
            advice.append(f"The last run had no text of {name}, whose perplexity rose {change}. Add some to keep it.")
        elif code.perplexity_before and code.perplexity > code.perplexity_before:
            advice.append(f"Tuning made {name} worse on held-out text. Use fewer --steps or a lower --learning_rate.")
    real, guided = figures.real, figures.guided
    if copies := guided.copies + figures.unguided.copies:
        advice.append(
            f"The model copies its training text: {copies} of {2 * len(guided.samples)} samples stand in it for half "
            "their length or more. Use fewer --steps or more text before you share the model."
        )
    if not all(code.train_tokens for code in figures.codes.values()):
        advice.append("Copying is not measured where the training text was not found. Pass it as --records.")
    if guided.distinct_pairs and guided.distinct_pairs < (real.distinct_pairs or 1) - 0.1:
        advice.append("Samples repeat themselves more than real text does. Lower --guidance, or pass --penalty 1.2.")
    if guided.fluency and real.fluency and guided.fluency > 1.5 * real.fluency:
        advice.append(
            "Samples are much less fluent than real text. Lower --guidance or --temperature, or train longer."
        )
    if figures.codes_left_out:
        advice.append(f"{figures.codes_left_out} smaller codes were left out. Raise --max_codes to judge them.")
    return advice


def about_comparing(models: Sequence[Figures]) -> list[str]:
    sizes = {tuple((name, code.scored_bytes) for name, code in figures.codes.items()) for figures in models}
    return (
        ["Each model was scored on its own held-out text. Pass --input to score all on one."] if len(sizes) > 1 else []
    )
