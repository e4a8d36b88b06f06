"""The phrases that announce a person's name, a street address or a reference, in some twenty languages.

The group `detail` of each pattern holds what is announced. Every repetition is bounded, so a search is linear.
"""

import regex


def pattern(source: str) -> "regex.Pattern[str]":
    """Compile a verbose pattern that ignores case, and in which `~` stands for a space."""
    return regex.compile(source.replace("~", r"\x20"), regex.VERBOSE | regex.IGNORECASE)


_WORD = r"\p{L}[\p{L}\p{M}'’-]{0,30}+"
NAME = rf"(?!\p{{Han}}){_WORD}(?:~{_WORD})?(?:~(?=(?-i:\p{{Lu}})){_WORD})?"
TITLE = r"(?:mr|mrs|ms|miss|mx|dr|herr|frau|monsieur|madame|señora?|sra?)\.?~"
GREETING = r"""(?:
    \b(?:hi|hello|hey|dear|good~(?:morning|afternoon|evening)|hola|estimad[oa]|bonjour|ch[eè]re?|hallo|liebe[rs]?
        |sehr~geehrter?|ciao|gentile|olá|prezad[oa]|beste|merhaba|здравствуйте|привет|уважаем(?:ый|ая)
        |مرحبا|عزيزي|عزيزتي|سلام|שלום|नमस्ते|प्रिय)\b
)"""
CLOSING = r"""(?:
    \b(?:thanks|thank~you|regards|sincerely|faithfully|cheers|best|wishes|signed|gracias|saludos|merci|cordialement
        |danke|grüße|grazie|obrigad[oa]|спасибо|уважением|شكرا|تحياتي|ممنون|תודה|धन्यवाद)\b
    |谢谢|此致|ขอบคุณ|감사합니다
)"""
REFERENCE = r"(?:(?=[a-z-]{0,20}\d)[a-z0-9][a-z0-9-]{4,30}|(?-i:[A-Z]{6}))\b"

# Whatever follows these is a name.
INTRODUCTION = pattern(rf"""
    (?:\b(?:(?:my|his|her|the|first|last|full)~(?:sur)?name(?:~is|['’]s)|(?:sur)?name:
        |in~the~name~of|under~the~name
        |me~llamo|mi~nombre~es|je~m['’]appelle|ich~heiße|mein~name~ist|mi~chiamo|meu~nome~é|mijn~naam~is|benim~adım
        |меня~зовут|اسمي|اسم~من|نام~من|שמי|मेरा~नाम|আমার~নাম|제~이름은)~|\b{TITLE})
    (?P<detail>{_WORD}(?:~{_WORD})?)
    |(?:我叫|名字是|姓名[:：]?|名前は)(?P<detail>\p{{L}}{{2,4}})
    |(?P<detail>\p{{Han}}{{1,5}})(?=と申します|様|さん)
    |ชื่อ~?(?P<detail>[\p{{Thai}}]{{2,20}}(?:~\p{{Thai}}{{2,20}})?)
""")

# A name often follows these, and so do other words.
OPENING = pattern(rf"""
    (?:\b(?:this~is|i~am|i['’]m|it['’]s|call~me|soy|je~suis|ich~bin|sono|sou|أنا)|{GREETING}|{CLOSING}[,!.]?)\s{{1,3}}
    (?P<detail>{NAME})
    |(?:\A|\n)(?P<detail>{NAME})~(?:here|speaking|again)\b
""")

# The last few words of a message, set apart from the rest.
SIGNATURE = pattern(rf"""
    (?:[\n,.!?—–।؟،。，！？]|\s-|{CLOSING})\s{{0,3}}-{{0,2}}~?
    (?!{CLOSING})(?P<detail>{NAME})[.!。।]?\s{{0,3}}\Z
""")

STREET = r"""(?:street|st|road|rd|avenue|ave|lane|ln|drive|dr|court|ct|close|way|place|pl|boulevard|blvd|terrace
    |crescent|gardens|square|row|grove|parade|highway|walk|mews|circle|trail|hill|park)\b"""
STREET_WORD = pattern(STREET)
ADDRESS = pattern(rf"""
    \b(?P<detail>\d{{1,5}}[a-z]?,?(?:~(?!(?:a|an|the|this|that|my|in|on|at|of|to|for)\b){_WORD}){{1,3}}?)~{STREET}
""")

NAMED_REFERENCE = pattern(rf"""
    \b(?<!\bour~)
    (?:booking|reservation|confirmation|order|invoice|ticket|case|claim|policy|account|customer|member(?:ship)?
        |tracking|ref|reference|pnr|buchung|bestellung|commande|réservation|pedido|reserva|ordine|заказ)
    (?:~(?:number|no|id|code|ref|reference))?(?:~is)?[\s.:\#]{{1,3}}
    (?P<detail>{REFERENCE})
""")

# People are not spoken of in these ways, and companies, products and towns are.
BEFORE_A_THING = pattern(r"(?r)\b(?:the|an?|my|your|our|their|new|in|using|use|via)~")
AFTER_A_THING = pattern(r"~(?:bank|air|airlines|airways|hotels?|insurance|group|inc|ltd|llc|app|pay|pro|plus|team)\b")
