"""The rules for what a rewrite must keep of its source. Those on negation and on persons know only English."""

import collections

import regex

from ctrl_ft.text import words

_VERBATIM = regex.compile(
    "|".join(
        [
            r"\{\{[^{}]*\}\}|\$?\{[^{}]*\}",  # Placeholders of templates.
            r"(?<!\d)%(?:\(\w+\)|\d\$)?[sd]\b",  # Those of printf.
            r"</?\p{L}[^<>]*>|&#?\w+;|`[^`]+`",  # Markup.
            r"(?:https?://|www\.)[^\s<>]*[^\s<>.,;:!?)\"']",
            r"(?<![\w.+-])[\w.+-]+@\w[\w-]*(?:\.\w[\w-]*)+",
            r"(?<!\w)[@#]\w+",
            r"(?=\p{Extended_Pictographic}|\p{Regional_Indicator})\X",  # Emoji.
        ]
    )
)
_NUMBER = regex.compile(r"\d+(?:[.,:]\d+)*")
_CAPITALIZED = regex.compile(r"(?<=\w\W+)\p{Lu}\p{Ll}[\p{L}\p{M}]*(?:-[\p{L}\p{M}]+)*")  # After the first word.
_LONGEST_NAME = 2  # Words. A sentence with little else than more capitalized words is a heading.
_OPENS_A_QUOTATION = regex.compile(r"(?<=\b\p{Ll}+[,;:]\W+|[\"\u201c])\p{Lu}\p{Ll}[\w']*(?= (?:\p{Ll}|I\b))")

_NEGATION = regex.compile(
    r"\b(?:no|not|never|none|nothing|nobody|nowhere|neither|nor|cannot|nay|n[ao]ught)\b|n ?' ?t\b"
    r"|\b(?:do|does|did|ca|wo|is|are|was|were|ai|has|have|could|would|should)nt\b"
)
# These can stand for a negation, and are too often something else to count as one.
_WEAK_NEGATION = regex.compile(
    r"\b(?:without|unless|except|lest|hardly|barely|only|stop\w*|fail\w*|lack\w*|refus\w+|avoid\w*|wrong\w*)\b"
    r"|\b(?:un(?!to|til|der|i)|dis|imp|inc)\w{4,}|\w{3,}less\b"
)
_PERSONS = {
    "I": "i me my mine myself im",
    "we": "we us our ours ourselves",
    "you": "you your yours yourself yourselves thou thee thy thine thyself ye u ur ya youre",
    "he": "he him his himself",
    "she": "she her hers herself",
}
_PERSON_OF = {word: person for person, spellings in _PERSONS.items() for word in spellings.split()}
_STEM = regex.compile(r"\w+")  # "I'm" gives "I", and "Maria's" gives "Maria".


def _names(sentence: str) -> set[str]:
    """A sentence's capitalized words, except one that opens it or a quotation. A heading has none."""
    names = set(_CAPITALIZED.findall(_OPENS_A_QUOTATION.sub("x", sentence)))
    is_heading = len(names) > _LONGEST_NAME and 3 * len(names) > 2 * (len(words.split(sentence)) - 1)
    return set() if is_heading else names


def _missing_names(sentence: str, other: str) -> list[str]:
    """The names of a sentence that the other lacks, in any case."""
    stems = set(_STEM.findall(words.folded(other)))
    return [name for name in _names(sentence) if not stems.issuperset(_STEM.findall(words.folded(name)))]


def changed_detail(before: str, after: str) -> str | None:
    """A phrase about a placeholder, markup, link, emoji, number or name that a rewrite drops or adds, if it has one."""
    old = collections.Counter(_VERBATIM.findall(before))
    new = collections.Counter(_VERBATIM.findall(after))
    before = _VERBATIM.sub(" ", before)
    after = _VERBATIM.sub(" ", after)
    old.update(set(_NUMBER.findall(before)))
    new.update(set(_NUMBER.findall(after)))
    dropped = [*(old - new), *_missing_names(before, after)]
    added = [*(new - old), *_missing_names(after, before)]
    if dropped:
        return f"it drops {', '.join(sorted(dropped))}"
    if added:
        return f"it adds {', '.join(sorted(added))}"
    return None


def changed_negation(before: str, after: str) -> str | None:
    """A phrase that says so, if one of the two sentences has a negation and the other has nothing like one."""
    old = words.folded(before)
    new = words.folded(after)
    for verb, negated, other in (("drops", old, new), ("adds", new, old)):
        weak_ones = set(_WEAK_NEGATION.findall(other)).difference(_WEAK_NEGATION.findall(negated))
        if _NEGATION.search(negated) and not _NEGATION.search(other) and not weak_ones:
            return f"it {verb} a negation"
    return None


def _persons(sentence: str, names: set[str]) -> list[str]:
    """The persons and the `names` that a sentence speaks of, in the order of their first mention."""
    mentions = (stem if stem in names else _PERSON_OF.get(stem.lower()) for stem in _STEM.findall(sentence))
    return list(dict.fromkeys(filter(None, mentions)))


def changed_persons(before: str, after: str) -> str | None:
    """A phrase that says so, if a rewrite puts one person in the place of another, or two trade their places."""
    names = _names(before) | _names(after)
    old = _persons(before, names)
    new = _persons(after, names)
    is_replaced = bool(set(old) - set(new)) and bool(set(new) - set(old))
    has_another_voice = ("by" in before.split()) != ("by" in after.split())
    is_swapped = len(old) == 2 and new == old[::-1] and not has_another_voice
    return "it changes who does what" if is_replaced or is_swapped else None
