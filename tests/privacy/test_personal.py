"""What is found, and what is left alone. In each text, «» marks the identifiers."""

import re

import pytest
from stdnum import luhn

from ctrl_ft.privacy import personal


def assert_finds_what_is_marked(marked):
    text = re.sub("[«»]", "", marked)
    assert [text[found.start : found.end] for found in personal.find(text)] == re.findall("«([^»]*)»", marked)


def checked(prefix, length):
    """A number that passes Luhn's check."""
    digits = (prefix + "730518264937051826")[: length - 1]
    return digits + luhn.calc_check_digit(digits)


@pytest.mark.parametrize(
    "spelled",
    [
        "ada.lee%40sea.org",
        "ada%2Elee%2540sea%2Eorg",
        "ada.lee&#64;sea.org",
        "ada.lee&#x40;sea&period;org",
        "ada.lee&amp;#064;sea.org",
        "ada.lee&commat;sea.org",
        "".join(f"&#{ord(letter)};" for letter in "ada.lee@sea.org"),
        r"ada.lee\u0040sea.org",
        r"ada.lee\x40sea.org",
        r"ada\.lee\@sea.org",
        "ada.lee=40sea.org",
        "ada.lee\u200b@sea.org",
        "ada.lee＠sea．org",
        "ada.lee [at] sea [dot] org",
        "ada(dot)lee(AT)sea(dot)org",
        "ada.lee{at}sea.org",
        "ada.lee <at> sea.org",
        "ada.lee[@]sea[.]org",
        "ada dot lee at sea dot org",
        "ada.lee AT sea DOT org",
        "ada.lee_at_sea.org",
        "ada.lee @ sea . org",
        "ada.lee at sea.org",
    ],
)
def test_an_address_is_found_and_is_the_same_in_any_encoding(spelled):
    text = f"Write to {spelled} today."
    (found,) = personal.find(text)
    assert (text[found.start : found.end], found.key) == (spelled, "ada.lee@sea.org")


@pytest.mark.parametrize(
    "marked",
    [
        "_«ada@sea.org»_, __«bo@sea.shop»__, **«cy@sea.org»** and `«di@sea.org»`",
        "«ada@sea.org»(home) or «bo@sea.shop»(old one)",
        "«lim@np.edu.sg», «kim@torch.co.uk» and «jo@self.com»",
        "https://sea.org?to=«ada@sea.org»&cc=«bo%2Bnews%40sea.org»#top",
        "https://sea.org,«ada@sea.org»,3",
        "Ask «ada@sea.org».Thanks",
        "«ada@sea.org»:hunter2 and «bo@sea.org»: please reply",
        r"Regards,\n«ada\_lee@sea.org»",
        "It is «ada84 at gmail.com»",
        "Look at sea.org, find us at sea dot com, or contact support at sea.com. I shopped @ sea.com",
        "Follow me @ada.social",
        "y = x@np.linalg.inv(a) + q@keys.transpose(1, 2) + w@self.out_proj",
        "rsync -a dist/ web@sea.org:www/ and scp a.txt web@sea.org:a.txt and web@sea.org:~",
        "ssh -p 2222 root@sea.org, svn+ssh://ada@sea.org/trunk, hg@sea.org:app.git",
        "postgres://app:secret@db.sea.org:5432/main",
    ],
)
def test_an_address_is_told_from_a_login_from_code_and_from_prose(marked):
    assert_finds_what_is_marked(marked)


@pytest.mark.parametrize("number", ["212-555-0187", "(212) 555-0187", "+44 161 496 0753", "0161 496 0753"])
@pytest.mark.parametrize(
    "setting",
    [
        "**Phone:** {}",
        "**{}**",
        "_{}_",
        "* {}",
        "|{}|3|",
        "Bo,41,{},7",
        "Bo\t41\t{}\t7",
        "Bo - {} - 24 hours",
        "{} - 9am to 5pm",
        "{}-9am",
        "{} 10:30",
        "Bo—{}—thanks",
        "{} * 2nd floor",
        "phone={}&x=1",
        "Call {}or write",
        "Tel{}x12",
        "Call {} $5 a minute",
        "<td>{}</td>",
        "The mobile for this order: {}",
        "Caller ID: {}",
        "For reservations: {}",
        "Thanks for the order. {}",
        "Ring me about my order: {}",
    ],
)
def test_a_phone_number_is_found_whole_beside_any_mark(setting, number):
    assert_finds_what_is_marked(setting.format(f"«{number}»"))


@pytest.mark.parametrize(
    "marked",
    [
        "«212-555-0187»,«212-555-0188»/«212-555-0189»;«212-555-0190»",
        "Call «0161 496 0753» «0161 496 0754»",
        "Call «2125550187»/«2125550188»",
        "«+44 161 496 0753»,«+44 161 496 0754» - «+1-212-555 0187»",
        "Call «212-555 0187» or «0171 - 234 5678»",
        "?tel=«%2B44+161+496+0753»&b=«%28212%29%20555-0188»",
        "«212&#8209;555&#8209;0187» and «+44&nbsp;161&nbsp;496&nbsp;0753»",
        "«2125550187» is my new number",
        "customer_phone: «2125550187»",
        "Bo-41-«212-555-0187», room 12 «212-555-0188», Bo,41,«212 555 0189»,7",
        "Ring my brother Matthew «5550187»",
        "Bo,41,«4111111111111111»,7",
        "My smartphone shows 40318842, and I rang about seats 1204/1205.",
        "We called about invoice 2125550187 and ISBN 0-306-40615-2. Call for 978-1-4028-9462-6.",
        "Part AB212-555-0187, or 212-555-0187-22",
        '{"phone": null, "created": 1718203344, "orderId": 2125550187}',
        "01/05/04 01/06/04 01/07/04 and +36314223356E-109",
        "12 * 98765 43210 = 1185185 18520",
    ],
)
def test_phone_numbers_are_told_from_each_other_and_from_other_numbers(marked):
    assert_finds_what_is_marked(marked)


@pytest.mark.parametrize(
    ("prefix", "length"),
    [
        *(("6759", length) for length in range(12, 20)),
        *[("5020", 13), ("2131", 15), ("1800", 15), ("3530", 19), ("2200", 19), ("3056", 14), ("8171", 16)],
        *[("9792", 16), ("8600", 16), ("5061", 19)],
    ],
)
def test_the_cards_of_every_issuer_are_found_without_a_word(prefix, length):
    number = checked(prefix, length)
    assert_finds_what_is_marked(f"It is «{number}», I think.")
    assert_finds_what_is_marked(f"It is «{' '.join(re.findall('.{1,4}', number))}», I think.")


@pytest.mark.parametrize(
    "marked",
    [
        f"My card «{checked('1354', 15)}» or fuel card «{checked('7002', 18)}»",
        "The card for this order is «4111111111111111»",
        "Card ID «4111111111111111», card «5555 5555\n5555 4444»",
        "Account number «4111 1111 1111 1111»",
        "Card «4111 - 1111 - 1111 - 1111», cc«5555555555554444»",
        "Call 12 «4111 1111 1111 1111» 123",
        "Order #4111111111111111, parcel no. 5555 5555 5555 4444, **Tracking:** 378282246310005",
        "378282246310005 is my order number",
        "What is the status of my order: 378282246310005?",
        "The gift card in booking 4111111111111112",
        "Ricardo discarded 4111111111111113",
        '{"card": null, "tracking_number": 4111111111111111}',
        "Order number:\n4111111111111111",
        "Bestellnummer: 4111111111111111",
        f"It shows {checked('35', 15)} and 0.4111111111111111",
    ],
)
def test_a_card_number_is_told_from_other_long_numbers(marked):
    assert_finds_what_is_marked(marked)


@pytest.mark.parametrize(
    "marked",
    [
        "«2125550187» works now. So call «212-555-0187».",
        "Order «4111111111111111» was paid by card «4111 1111 1111 1111».",
        "ref«GB82WEST12345698765432»x, that is «GB82 WEST 1234 5698 7654 32»",
        "IBAN«GB82WEST12345698765432»",
        "ssh «ada@sea.org» fails, so write to «ada@sea.org».",
    ],
)
def test_an_identifier_that_is_recognized_once_is_found_everywhere(marked):
    assert_finds_what_is_marked(marked)
