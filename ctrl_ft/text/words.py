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

WORD = regex.compile(
    rf"{UNSPACED}\p{{M}}*|{SPACED}{_REST_OF_A_WORD}*(?:['\u2019]{SPACED}{_REST_OF_A_WORD}*)*", regex.VERSION1
)
_TOKEN = regex.compile(rf"{WORD.pattern}|\S", regex.VERSION1)
_BEGINS_SPACED = regex.compile(SPACED, regex.VERSION1)
_ENDS_SPACED = regex.compile(rf"{SPACED}\p{{M}}*\Z", regex.VERSION1)
_BEGINS_UNSPACED = regex.compile(UNSPACED, regex.VERSION1)
_DIGIT = regex.compile(r"[\p{Nd}--0-9]", regex.VERSION1)
_NO_LETTERS = regex.compile(r"[^\p{L}\p{M}\p{N}]+|\p{Variation_Selector}")
_NO_ASCII_LETTERS = {code: None for code in range(128) if not chr(code).isalnum()}

_FULL_WIDTH = 0xFEE0  # Added to an ASCII character's number, it gives that of its full-width form.
_LOOK_ALIKES = str.maketrans("\u2018\u2019\u02bc\u201c\u201d", "'" * 3 + '"' * 2)
_LOOK_ALIKES |= {ord(plain) + _FULL_WIDTH: ord(plain) for plain in string.ascii_letters + string.digits}


def split(text: str) -> list[str]:
    """Its words, without punctuation. In a script without spaces, each letter with its marks counts as one."""
    return WORD.findall(text)


def tokens(text: str) -> list[str]:
    """Its words, and each other character that is not white space."""
    return _TOKEN.findall(text)


def spaced_alike(text: str) -> str:
    """Its words with one space between them, and none in a script that has none."""
    return "".join(word if is_unspaced(word) else f" {word}" for word in split(text)).lstrip()


def is_unspaced(word: str) -> bool:
    """Whether it begins in a script that puts no space between words."""
    return bool(_BEGINS_UNSPACED.match(word))


def alone(phrase: str) -> "regex.Pattern[str]":
    """A pattern that finds the phrase wherever it is not part of a longer word."""
    before = rf"(?<!{SPACED}\p{{M}}*)" if _BEGINS_SPACED.match(phrase) else ""
    after = _REST_OF_A_WORD if _ENDS_SPACED.search(phrase) else r"\p{M}"
    return regex.compile(f"{before}{regex.escape(phrase)}(?!{after})", regex.VERSION1)


def ascii_digits(text: str) -> str:
    """With the digits of every script as 0 to 9. Each character keeps its place."""
    return text if text.isascii() else _DIGIT.sub(lambda digit: str(unicodedata.digit(digit[0], 0)), text)


def folded(text: str) -> str:
    """One spelling for a text in any case, with straight or curly quotes, and with composed or decomposed accents."""
    if text.isascii():
        return text.lower()
    small = unicodedata.normalize("NFC", text.casefold()).translate(_LOOK_ALIKES)
    return small.replace("i\u0307", "i")  # What is left of the Turkish capital I with a dot.


def letters(text: str) -> str:
    """Its letters, marks and digits, folded. Texts that differ only by case, punctuation or spacing have the same."""
    if text.isascii():
        return text.lower().translate(_NO_ASCII_LETTERS)
    return _NO_LETTERS.sub("", folded(ascii_digits(unicodedata.normalize("NFKC", text))))
