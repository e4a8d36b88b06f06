"""Find a word for the style of a code whose own name, such as "0", tells the teacher nothing."""

import collections
import math
from collections.abc import Sequence

import regex

from ctrl_ft.inference.requests import make_requests
from ctrl_ft.rewriting.rewriter import Generate
from ctrl_ft.settings import config
from ctrl_ft.text import words
from ctrl_ft.tokenizers.conversation import Conversation
from ctrl_ft.weights.pretrained import Pretrained

_TELLING_NAME = regex.compile(r"\D*\p{L}{3}\D*")  # Unlike "0", "B" and "label_1".
_OPPOSITES = (
    ("positive", "negative"),
    ("formal", "casual"),
    ("polite", "vulgar"),
    ("modern", "archaic"),
    ("simple", "complex"),
    ("plain", "poetic"),
    ("serious", "humorous"),
    ("calm", "angry"),
)
_TYPICAL_WORDS = 10
_LIKELIEST_TOKENS = 1000
_ONE_TOKEN = config.Sampling(temperature=0, guidance=1, max_tokens=1, seed=0)


def is_telling(name: str) -> bool:
    """Whether the name of a code is made of words."""
    return bool(_TELLING_NAME.fullmatch(name))


def _shares(texts: Sequence[str]) -> dict[str, float]:
    """The share of the texts that each word occurs in."""
    counts = collections.Counter(word for text in texts for word in dict.fromkeys(words.split(words.folded(text))))
    return {word: count / len(texts) for word, count in counts.items()}


def typical_words(texts: Sequence[str], others: Sequence[str]) -> list[str]:
    """The words that most surely occur more often in `texts` than in `others`, by a z-score."""
    own = _shares(texts)
    other = collections.defaultdict(float, _shares(others))
    scores = {word: (share - other[word]) / math.sqrt(share + other[word]) for word, share in own.items()}
    return sorted(scores, key=scores.__getitem__, reverse=True)[:_TYPICAL_WORDS]


def _question(typical: Sequence[str]) -> Conversation:
    messages = [
        {"role": "user", "content": f"A text is full of these words: {', '.join(typical)}. What is its tone or style?"},
        {"role": "assistant", "content": "They make a text sound"},
    ]
    return Conversation(messages, continues=True)


def style_of(model: Pretrained, generate: Generate, texts: Sequence[str], others: Sequence[str]) -> str | None:
    """The word that best tells `texts` from `others`, or None if the model has no single tokens for such words.

    A small model calls nearly any text "sarcastic". So it is shown only the typical words of each side, and the word
    is taken from the pair of opposites whose odds differ most between the two answers.
    """
    chats = [(_question(typical_words(*sides)), "") for sides in ((texts, others), (others, texts))]
    requests = make_requests(model, chats, _ONE_TOKEN, min(_LIKELIEST_TOKENS, len(model.tokenizer)))
    generate(requests)
    own, other = (request.logprobs[0].likeliest for request in requests)

    def lead(token: int) -> float:
        return own.get(token, min(own.values())) - other.get(token, min(other.values()))

    margins = {}
    for word, opposite in _OPPOSITES:
        first = model.tokenizer.word_id(word)
        second = model.tokenizer.word_id(opposite)
        if first is not None and second is not None:
            margins[word] = lead(first) - lead(second)
            margins[opposite] = -margins[word]
    return max(margins, key=margins.__getitem__, default=None)
