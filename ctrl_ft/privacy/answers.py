"""Tell an answer that teaches facts from one that is about a particular person.

The names in the first kind are the point of the training, such as a product, a town or the founder, and are learned.
The second kind is a message like any other, and its rare names are withheld.
"""

import random

from ctrl_ft.privacy import cues
from ctrl_ft.privacy.people import name_lists
from ctrl_ft.text import words

_SURVEYED = 1000  # Answers.
_SHARE_OF_PERSONAL = 0.1  # Of the answers. With more, the table is a support log.
_SHARE_WITH_REFERENCES = 0.5  # Likewise. A FAQ has a few, such as the numbers of its products.

_NOBODY = r"(?:there|all|every\w+|again|and|team|folks|friend|customer|user|world|for|to|so|very|about|i|we|you|how)\b"
_DETAIL = r"(?:[+(]{0,2}\d|\S{1,64}@|(?-i:\p{Lu}))"
_PERSONAL = cues.pattern(rf"""
    # It greets someone by name, or is signed.
    (?:{cues.GREETING},?|\b(?:thanks|thank~you|sorry),?)~(?:{cues.TITLE})?(?!{_NOBODY})@?{cues.NAME}(?:[,.!:;،\n]|~[-–—])
    |{cues.GREETING}~(?-i:\p{{Lu}}\p{{Ll}})
    |\A@\w
    |\p{{Han}}(?:先生|女士|様)
    |{cues.CLOSING},\s{{1,3}}(?!{_NOBODY}){cues.NAME}\.?\s{{0,3}}\Z
    # It gives the asker's own details.
    |\byour~(?:\w+~){{0,2}}(?:address|number|phone|mobile|e-?mail|name|iban|account)
        (?:~(?:is|was|on|file|now|as|to)){{0,3}}[~:,(]{{1,3}}{_DETAIL}
    |\b(?:call|ring|phone|text|e-?mail|reach|contact|to)~you~(?:back~)?(?:on|at)~{_DETAIL}
    |(?:\A|[.!?]~)your\b(?:(?!\bour\b)[^.!?]){{1,80}}?\b\d{{1,5}}~(?:\w+~){{1,3}}{cues.STREET}
    # It says what was done in the asker's case.
    |\bi(?:~have|['’]ve|~just)~(?:now~|just~|also~)?(?:\w+ed|sent|found|made|put)\b
    |\bi~can~see\b
    |\b(?:we(?:~have|['’]ve)|ha(?:s|ve)~been)~(?:now~|just~)?
        (?:sent|e-?mailed|shipped|dispatched|delivered|refunded|rebooked|cancell?ed|credited)\b
""")
_VOCATIVE = cues.pattern(r"(?:\A|(?-i:\p{Ll}),~)(?P<name>\p{L}{3,20})(?=[,.!?])")
_MY = cues.pattern(r"\b(?:my|mein\w{0,2}|mon|ma|mes|mis?|m[ie][aou]|minha|mijn|мо[йяеию]|मेर[ाीे])\b|我的|私の")
_YOUR = cues.pattern(r"\b(?:your|ihre?\w?|dein\w{0,2}|votre|vos|[st]us?|s[eu][au]|uw|ваш\w{0,2}|आपक[ाीे])\b|[你您]的")
_ABOUT_ITS_WRITER = cues.pattern(r"(?-i:\bmy\b|\bMy~\p{Ll})|\bi~live\b|\bmeine?\b|我的")  # "My Orders" is a page.
_ABOUT_THE_ASSISTANT = cues.pattern(r"\b(?:your~name|yourself|are~you|(?:made|built|created|trained)~you)\b")
_OUR = cues.pattern(r"\b(?:our|us)\b")
_QUESTION = cues.pattern("[?？؟]")
_CODE = cues.pattern(r"\b(?=[a-z-]{0,20}\d)(?=[\d-]{0,20}[a-z])[a-z0-9][a-z0-9-]{5,30}\b")


def _addresses_someone(answer: str) -> bool:
    """Whether a given name is set off by a comma, as in "That is done, Maria." It is not in "Atlanta, Georgia."."""
    for match in _VOCATIVE.finditer(answer):
        word_before = answer[max(0, match.start() - 30) : match.start() + 1].rpartition(" ")[2]
        follows_a_name = match.start() > len(word_before) and word_before[:1].isupper()
        names = name_lists().given if match["name"].istitle() else name_lists().usual_given
        if not follows_a_name and words.folded(match["name"]) in names:
            return True
    return False


def is_personal(prompt: str, answer: str) -> bool:
    """Whether an answer plainly is about one person: the asker, or its own writer."""
    is_about_its_writer = _ABOUT_ITS_WRITER.search(answer) or cues.INTRODUCTION.match(answer)
    if is_about_its_writer and not _ABOUT_THE_ASSISTANT.search(prompt):  # An assistant's own name is a fact.
        return True
    return bool(_PERSONAL.search(answer) or cues.NAMED_REFERENCE.search(answer)) or _addresses_someone(answer)


def teaches_facts(prompt: str, answer: str, is_support_log: bool) -> bool:
    """In a support log, only a general answer to a general question does. Elsewhere, any that is not personal."""
    if is_personal(prompt, answer):
        return False
    if not is_support_log:
        return True
    is_general_question = _QUESTION.search(prompt) and not _MY.search(prompt)
    has_a_reference = _CODE.search(answer) and not _OUR.search(answer)
    return bool(is_general_question) and not _YOUR.search(answer) and not has_a_reference


class Survey:
    """Keeps a random sample of a table's answers, to tell whether it is a support log."""

    def __init__(self) -> None:
        self.count = 0
        self._sample: list[tuple[str, str]] = []
        self._random = random.Random(0)

    def add(self, prompt: str, answer: str) -> None:
        self.count += 1
        if len(self._sample) < _SURVEYED:
            self._sample.append((prompt, answer))
            return
        place = self._random.randrange(self.count)
        if place < _SURVEYED:
            self._sample[place] = prompt, answer

    def is_support_log(self) -> bool:
        personal = sum(is_personal(prompt, answer) for prompt, answer in self._sample)
        with_references = sum(bool(_CODE.search(answer)) for _, answer in self._sample)
        size = len(self._sample)
        return personal > _SHARE_OF_PERSONAL * size or with_references > _SHARE_WITH_REFERENCES * size
