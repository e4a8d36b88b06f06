"""The two questions that every report answers in words."""

from ctrl_ft.evaluation.figures import Figures

STEERS = 0.8  # The control accuracy from which a code does.
FEWEST_SAMPLES = 5  # Of a code, to say anything about it.


def can_judge_codes(figures: Figures) -> bool:
    return len(figures.guided.samples) >= FEWEST_SAMPLES * len(figures.codes)


def _steering(figures: Figures) -> str:
    if (judged := figures.guided.control) is None:
        return "Not measured. With one code there is nothing to tell it from."
    chance = len({code.column for code in figures.codes.values()}) / len(figures.codes)
    count = len(figures.guided.samples)
    found = f"{judged.accuracy:.0%} of {count:,} samples match their code, and chance is {chance:.0%}."
    if not can_judge_codes(figures) or (judged.low <= chance and judged.high >= STEERS):
        return f"There are too few samples to tell. {found} Pass more --samples."
    if judged.low <= chance:
        return f"No. The codes do not steer: {found}"
    is_partial = any((judged.of_code(index) or 0) < STEERS for index in range(len(figures.codes)))
    return f"{'Partly' if is_partial else 'Yes'}. {found}"


def _copying(figures: Figures) -> str:
    readings, trained = (figures.unguided, figures.guided), [code.train_tokens for code in figures.codes.values()]
    count, copies = sum(len(own.samples) for own in readings), sum(own.copies for own in readings)
    if not any(trained):
        return "Not measured, since the training text was not found. Pass it as --records."
    longest = f"The longest run that a sample shares with it is {max(own.longest_copy for own in readings)} tokens"
    longest += f", against {figures.real.longest_copy} for real held-out text." if figures.real.samples else "."
    if copies:
        return (
            f"Yes. {copies:,} of {count:,} samples stand in the training text for half their length or more. {longest}"
        )
    return f"No. None of {count:,} samples stands in the training text for half its length. {longest}"


def answers(figures: Figures) -> dict[str, str]:
    return {"Do the codes steer?": _steering(figures), "Does the model copy?": _copying(figures)}
