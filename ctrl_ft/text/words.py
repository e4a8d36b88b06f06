"""Words, digits and equal texts, in any script.

Python's `re` takes the vowel signs of Hindi and Thai for punctuation, and `str.split` takes a Chinese sentence for one
word. So nothing else in the package decides what a word is.
"""

import string
import unicodedata

import regex

# Chinese, Japanese, Thai, Lao, Khmer, Burmese and Tibetan put no space between words.
UNSPACED = r"[[\p{Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Tibetan}\p{Line_Break=Complex_Context}]&&\p{L}]"
SPACED = rf"[[\p{{L}}\p{{N}}]--{UNSPACED}]"
_REST_OF_A_WORD = rf"(?:{SPACED}|[\p{{M}}\p{{Join_Control}}])"
_UNSPACED_WORD = rf"{UNSPACED}\p{{M}}*"  # One letter, with its marks.
_SPACED_WORD = rf"{SPACED}{_REST_OF_A_WORD}*"
_APOSTROPHE = r"['\u2019]"

WORD = regex.compile(rf"{_UNSPACED_WORD}|{_SPACED_WORD}(?:{_APOSTROPHE}{_SPACED_WORD})*", regex.VERSION1)
_TOKEN = regex.compile(rf"{WORD.pattern}|\S", regex.VERSION1)
_BEGINS_SPACED = regex.compile(SPACED, regex.VERSION1)
_ENDS_SPACED = regex.compile(rf"{SPACED}\p{{M}}*\Z", regex.VERSION1)
_BEGINS_UNSPACED = regex.compile(UNSPACED, regex.VERSION1)
_DIGIT = regex.compile(r"[\p{Nd}--0-9]", regex.VERSION1)
_NO_LETTERS = regex.compile(r"[^\p{L}\p{M}\p{N}]+|\p{Variation_Selector}")
_NO_ASCII_LETTERS = {code: None for code in range(128) if not chr(code).isalnum()}

_FULL_WIDTH = 0xFEE0  # Added to an ASCII character's number, it gives that of its full-width form.
_LOOK_ALIKES = str.maketrans("\u2018\u2019\u02bc", "'''") | str.maketrans("\u201c\u201d", '""')
_LOOK_ALIKES |= {ord(plain) + _FULL_WIDTH: ord(plain) for plain in string.ascii_letters + string.digits}


def split(text: str) -> list[str]:
    """The words of a text, without punctuation. In a script without spaces, each letter with its marks is a word."""
    return WORD.findall(text)


def tokens(text: str) -> list[str]:
    """Split a text into its words and its other single characters, such as punctuation. White space is dropped."""
    return _TOKEN.findall(text)


def spaced_alike(text: str) -> str:
    """A text's words, joined by single spaces and without punctuation. A script that has no spaces gets none."""
    return "".join(word if is_unspaced(word) else f" {word}" for word in split(text)).lstrip()


def is_unspaced(word: str) -> bool:
    """Whether a word begins in a script, such as Chinese or Thai, that puts no space between words."""
    return bool(_BEGINS_UNSPACED.match(word))


def alone(phrase: str) -> "regex.Pattern[str]":
    """A pattern that finds the phrase wherever it is not part of a longer word."""
    before = rf"(?<!{SPACED}\p{{M}}*)" if _BEGINS_SPACED.match(phrase) else ""
    after = _REST_OF_A_WORD if _ENDS_SPACED.search(phrase) else r"\p{M}"
    return regex.compile(f"{before}{regex.escape(phrase)}(?!{after})", regex.VERSION1)


def ascii_digits(text: str) -> str:
    """A text with the digits of every script replaced by 0 to 9. Each character keeps its position."""
    return text if text.isascii() else _DIGIT.sub(lambda digit: str(unicodedata.digit(digit[0], 0)), text)


def folded(text: str) -> str:
    """Normalize a text for comparison: lower case, straight quotes, composed accents, and no full-width letters."""
    if text.isascii():
        return text.lower()
    small = unicodedata.normalize("NFC", text.casefold()).translate(_LOOK_ALIKES)
    return small.replace("i\u0307", "i")  # What is left of the Turkish capital I with a dot.


def letters(text: str) -> str:
    """Reduce a text to its letters, marks and digits, in lower case.

    Texts that differ only in case, punctuation or spacing give the same result.
    """
    if text.isascii():
        return text.lower().translate(_NO_ASCII_LETTERS)
    return _NO_LETTERS.sub("", folded(ascii_digits(unicodedata.normalize("NFKC", text))))
