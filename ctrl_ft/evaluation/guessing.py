"""How hard a text is to guess for someone who never saw the training text. An easy guess is no evidence of a leak."""

from collections.abc import Sequence

from ctrl_ft.inference.engine import Engine
from ctrl_ft.text import words

_CONTEXT = 200  # The characters before a text that the base is shown.
_NATS_OF_A_CHARACTER = 2.3  # One in ten, for a digit or a letter of a name.
_NATS_OF_A_KEY_CHARACTER = 3.6  # One in 36, in a word that mixes letters and digits.
_NATS_OF_AN_UNSPACED_LETTER = 7.0  # One in a thousand, as for a Chinese character.


def surprises(base: Engine, texts: Sequence[tuple[str, str]]) -> list[float]:
    """For each (context, text), the loss of the untuned base on the text after that context, in nats."""
    encode = base.source.tokenizer.encode
    contexts = [context[-_CONTEXT:] for context, _ in texts]
    before = base.score([(None, encode(context.rstrip(" "))) for context in contexts])
    after = base.score([(None, encode(context + text)) for context, (_, text) in zip(contexts, texts, strict=True)])
    return list(map(float, before - after))


def surprise_of_form(text: str) -> float:
    """The nats that it takes to guess a text whose form is known, such as four digits.

    Tuning teaches such forms, and so can make a text far easier to guess than the base finds it.
    """
    nats = 0.0
    for word in words.split(text):
        if words.is_unspaced(word):
            nats += _NATS_OF_AN_UNSPACED_LETTER
        elif any(map(str.isdigit, word)) and not word.isdigit():
            nats += _NATS_OF_A_KEY_CHARACTER * len(word)
        else:
            nats += _NATS_OF_A_CHARACTER * len(word)
    return nats
