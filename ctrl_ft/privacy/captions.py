"""Read what the words around a number call it: "order no. 123", `"order_id": 123`, "123 is my order number"."""

import re
from typing import NamedTuple

import regex

CONTEXT = 48  # Characters on either side of a number that may say what it is.

_OTHER_THINGS = r"""
    (?: order | invoice | receipt | (?<!card[ ])(?:ref\.?|reference) | booking | reservation | confirmation
      | transaction | ticket | case | claim | policy | account | tracking | parcel | shipment | waybill | awb | flight
      | isbn | issn | imei | iccid | ean | upc | gtin | barcode | sku | part | serial | s/n | item | product | model
      | (?<!(?:caller|card)[ ])id | version | build | error | timestamp )s?
"""
_OTHER_THINGS_ABROAD = r"""
    (?: (?:bestell|auftrags|rechnungs|sendungs|serien)(?:nummer|nr) | bestellung | commande | facture | suivi
      | pedido | factura | seguimiento | ordine | заказа? | سفارش )
"""
_OTHER_BEFORE = regex.compile(
    rf"""
    (?: \b (?P<thing> {_OTHER_THINGS} | {_OTHER_THINGS_ABROAD} )
        (?: [ ] (?: numbers? | (?:num|no|nr)\.? | id | code ) )?
        (?: [ ] (?: is | was | are | reads | ist | est | es ) )?
      | (?P<thing> 订单号? | 单号 | 注文番号 | 주문번호 ) 是?
    )
    [ \t:：\#№=*_`"'(\[>-]*
    (?: (?<= : | no | number ) \s+ )?  # In a form, it may stand on the next line.
    \Z
    """,
    regex.VERBOSE | regex.IGNORECASE | regex.REVERSE,
)
_OTHER_AFTER = regex.compile(
    rf"[ ](?:is|was)[ ](?:my|the|our|your)[ ](?P<thing>{_OTHER_THINGS})\b", regex.VERBOSE | regex.IGNORECASE
)
# In "the phone on my account is", the number is not the account's.
_ASIDE = regex.compile(
    r"""
    [ ] (?: (?:on|to|for|in|of|with|from) [ ] (?:my|the|this|that|your|our|his|her|their) [ ] \w+
          | in [ ] case
          | for [ ] reference )
    (?= (?: [ ] is | [ ] was | : ) \W* \Z )
    """,
    regex.VERBOSE | regex.IGNORECASE,
)
_TOPIC = regex.compile(r"(?:(?<!number|\bi|\bwa)s:?| -|\babout \w+ \w+:)[ *]*\Z")
_JSON_KEY = re.compile(r"""["']([\w -]+)["']: ?\[?["']?\Z""")
_VAGUE_KEYS = "number", "value", "to", "from", "home", "work", "primary"  # An earlier key may say more.
_WITHIN_A_NAME = re.compile(r"(?<=[a-z])(?:_|(?=[A-Z]))(?=[A-Za-z])(?<!\bi)")  # As in order_id and orderId.
_END_OF_A_SENTENCE = re.compile(r"[.!?]\s+(?=[A-Z])")


class Caption(NamedTuple):
    sentence: str  # The words before the number that may be about it.
    other: str = ""  # The other thing that it is called, such as "order".
    is_an_aside: bool = False  # Whether that word stands in an aside, as in "the phone on my order is".
    is_a_topic: bool = False  # Whether that word may only say what the number is for, as in "Orders:".


def read(before: str, after: str) -> Caption:
    """Return what the texts `before` and `after` a number call it."""
    key = _JSON_KEY.search(before)
    if key and key[1].lower() not in _VAGUE_KEYS:
        before = key[0]
    before = _WITHIN_A_NAME.sub(" ", before)
    sentence = _END_OF_A_SENTENCE.split(before)[-1]
    if other := _OTHER_BEFORE.match(_ASIDE.sub("", before)):
        return Caption(sentence, other["thing"].lower(), is_a_topic=bool(_TOPIC.search(before)))
    if other := _OTHER_AFTER.match(after):
        return Caption(sentence, other["thing"].lower())
    if other := _OTHER_BEFORE.match(before):
        return Caption(sentence, other["thing"].lower(), is_an_aside=True)
    return Caption(sentence)


def text_before(text: str, place: int, context: str) -> str:
    """Return the characters before `place` that may say what is there. `context` comes before `text`."""
    return (context + text[max(0, place - CONTEXT) : place])[-CONTEXT:]
