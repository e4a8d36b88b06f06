"""The page in a real browser, at the widths of a desktop and of a phone."""

import dataclasses
import json
import shlex
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect

from ctrl_ft import generate
from ctrl_ft.control.conditions import Column
from ctrl_ft.rewriting import rewriter
from ctrl_ft.serving import rewrites
from ctrl_ft.weights import folder
from ctrl_ft.weights.opening import open_model
from tests.serving.servers import serving_here
from tests.support import HOSTILE, random_model

expect.set_options(timeout=30_000)
WRITE, STATUS, ALERT = "#write [type=submit]", "#write [role=status]", "#write [role=alert]"


@pytest.fixture(scope="module")
def url(tuned):
    with serving_here(open_model(str(tuned))) as url:
        yield url


@pytest.fixture(params=[1280, pytest.param(375, marks=pytest.mark.variant)])
def page(browser, request):
    with browser.new_page(viewport={"width": request.param, "height": 800}) as page:
        page.asked, faults = [], []
        page.on("request", lambda asked: page.asked.append(asked.url))
        page.on("pageerror", faults.append)
        yield page
        assert page.evaluate("document.body.scrollWidth") <= request.param
        assert not faults


def written(page, action):
    """The title and the text of each card, once what `action` began is done."""
    with page.expect_response("**/v1/completions"):
        action()
    expect(page.locator(STATUS)).to_contain_text("Done")
    return dict(zip(*(page.locator(f"article {part}").all_text_contents() for part in ("h3", ".text")), strict=True))


def test_a_change_keeps_the_seed_and_shows_the_sample_before_it(page, url):
    page.goto(url)
    page.fill("#prompt", HOSTILE)
    first = written(page, lambda: page.press("#prompt", "Control+Enter"))
    assert list(first) == [HOSTILE, "Sea", "Sums", f"50% {HOSTILE} + 50% Sea"]
    assert all(text.startswith(HOSTILE) and text != HOSTILE for text in first.values())

    blended = written(page, lambda: page.get_by_role("slider", name="Blend").fill("0.25"))
    assert (blended["Sea"], page.locator(".before").count()) == (first["Sea"], 1)
    assert f"75% {HOSTILE} + 25% Sea" in blended
    assert len(written(page, lambda: page.select_option("#first", "Sea"))) == 4

    page.asked.clear()
    slider = page.get_by_role("slider", name="Temperature")
    slider.focus()
    written(page, lambda: [page.keyboard.press("ArrowLeft") for _ in range(15)])
    assert sum("completions" in asked for asked in page.asked) == 1
    assert page.locator(".before").all_text_contents()[1] == f"Before, with temperature 0.8:{first['Sea']}"
    written(page, lambda: slider.fill("1"))
    assert written(page, lambda: page.click("#redraw"))["Sea"] != first["Sea"]

    controls = page.locator("button, input, select, summary").filter(visible=True).all()
    assert min(control.bounding_box()["height"] for control in controls) >= 44
    assert page.evaluate("[window.hacked, document.scripts.length]") == [None, 1]
    assert all(asked.startswith(url) for asked in page.asked)


@pytest.fixture(scope="module")
def reviews(tmp_path_factory):
    """A distilled model with commas in its codes, a default code and a column of numbers, served under another name."""
    columns = {"by": Column(("Poe, E.", "Poe")), "stars": Column(("stars=1", "stars=3", "stars=4"), span=(1, 4))}
    source = random_model(layers=1, names=[*columns["by"].codes, *columns["stars"].codes])
    codes = source.codes.with_columns(columns)
    distilled = {name: ids[::-1] for name, ids in codes.prefixes.items()}
    codes = dataclasses.replace(codes, distilled=distilled, default_guidance=1.75, default=("Poe",))
    path = tmp_path_factory.mktemp("it's here") / "reviews"
    folder.write(dataclasses.replace(source, stored_codes=codes), path)
    with serving_here(open_model(str(path)), served_model_name="critic") as url:
        yield url


def test_the_command_and_the_request_of_a_card_write_it_again(browser, reviews, tmp_path, capsys, monkeypatch):
    def check(samples, title):
        card = page.locator("article").nth(list(samples).index(title))
        command, request = map(shlex.split, card.locator("pre").all_text_contents())
        assert "wha'$(le" + httpx.post(request[1], content=request[-1]).json()["choices"][0]["text"] == samples[title]
        capsys.readouterr()
        assert generate.main([*command[2:], "--json"]) == 0
        assert "wha'$(le" + json.loads(capsys.readouterr().out)["text"] == samples[title]

    monkeypatch.chdir(tmp_path)
    with browser.new_page() as page:
        page.goto(reviews)
        page.fill("#prompt", "wha'$(le")
        samples = written(page, lambda: page.get_by_role("button", name="any by").click())
        for title in ("Poe, E.", "No code", "50% Poe, E. + 50% Poe"):
            check(samples, title)
        page.select_option("#compared", "stars")
        check(written(page, lambda: page.select_option("[name=by]", "Poe, E.")), "stars=3+Poe, E.")


def test_only_the_page_on_this_machine_is_told_the_models_path(reviews):
    def shown(**headers):
        return httpx.get(f"{reviews}/v1/models", headers=headers).json()["data"][0]["flags"]["model"]

    assert (Path(shown(referer=f"{reviews}/")) / "model.json").is_file()
    assert shown() == shown(referer="https://proxy.example/") == "critic"
    assert shown(referer=f"{reviews}/", forwarded="for=192.0.2.1") == "critic"


def test_guidance_moved_and_moved_back_is_named_and_says_when_it_leaves_the_distilled_codes(page, reviews):
    page.goto(reviews)
    first = written(page, lambda: page.click(WRITE))["Poe"]
    card, slider = page.locator("article").nth(1), page.get_by_role("slider", name="Guidance")
    usual = slider.input_value()
    expect(card).not_to_contain_text("not from the distilled")
    expect(page.locator("article").last).to_contain_text("not from the distilled")

    guided = written(page, lambda: slider.fill("3"))["Poe"]
    assert card.locator(".before").text_content() == f"Before, with guidance 1.75:{first}"
    expect(card).to_contain_text("not from the distilled")
    expect(page.locator("#distilled")).to_contain_text("leaves the distilled codes, which write at 1.75")

    assert written(page, lambda: slider.fill(usual))["Poe"] == first != guided
    assert card.locator(".before").text_content() == f"Before, with guidance 3:{guided}"
    expect(card).not_to_contain_text("not from the distilled")
    written(page, lambda: page.get_by_role("slider", name="Length").fill("8"))
    assert card.locator(".before").text_content() == f"Before, with length 64:{first}"


@pytest.mark.slow
def test_a_column_of_numbers_has_a_slider_over_its_range(page, reviews):
    described = httpx.get(f"{reviews}/v1/models/critic").json()
    assert (described["ranges"], described["columns"]["stars"][0]) == ({"stars": [1, 4]}, "stars=1")
    page.goto(reviews)
    slider, card = page.get_by_role("slider", name="stars"), page.locator("article").nth(1)
    assert "Poe+stars=1" in written(page, lambda: slider.press("Home"))
    expect(card).not_to_contain_text("not from the distilled")
    assert "Poe+stars=2.5" in written(page, lambda: slider.fill("2.5"))
    expect(card).to_contain_text("not from the distilled")
    assert "Poe" in written(page, page.get_by_role("checkbox", name="any stars").check)
    expect(card).to_contain_text("Before, with stars=2.5:")

    written(page, lambda: page.select_option("#compared", "stars"))
    assert list(written(page, lambda: slider.fill("3.5"))) == ["stars=3.5", "stars=1", "stars=3", "stars=4"]


def described_as(page, url, **changes):
    """Have the page take the model for one with these fields."""
    listed = httpx.get(f"{url}/v1/models").json()
    listed["data"][0] |= changes
    page.route("**/v1/models", lambda route: route.fulfill(json=listed))


def test_a_number_has_round_steps_a_box_and_the_first_card(page, reviews):
    described_as(page, reviews, ranges={"stars": [3, 987]})
    page.goto(reviews)
    page.select_option("#compared", "stars")
    slider, box = page.get_by_role("slider", name="stars"), page.get_by_role("spinbutton", name="stars")
    slider.fill("500")
    slider.press("ArrowRight")
    expect(box).to_have_value("510")
    assert slider.bounding_box()["width"] > 2 * 990 / 10
    slider.press("Home")
    expect(box).to_have_value("3")
    box.fill("3.25")
    box.press("Enter")
    expect(page.locator("article h3")).to_have_text(["stars=3.25", "stars=1", "stars=3", "stars=4"])


@pytest.mark.parametrize("page", [375], indirect=True)
def test_a_failed_rewrite_keeps_its_faults_in_view_until_its_text_goes(page, reviews, monkeypatch):
    text = "and on " * 400

    async def failing(*_):
        return rewriter.Rewrite([(text, text)], [("It is 86400.", "it drops 86400"), (None, "it is not Poe")])

    monkeypatch.setattr(rewrites, "rewrite", failing)
    monkeypatch.setattr(rewriter, "condition_for", lambda *_: ("Poe",))
    described_as(page, reviews, rewrites=True)
    page.goto(reviews)
    page.fill("#original", text)
    page.click("#rewrite button")
    lines = ["It is 86400.: it drops 86400.", "The whole text: it is not Poe."]
    expect(page.locator("#verdict li")).to_have_text(lines)
    expect(page.locator("#verdict")).to_be_in_viewport(ratio=0.9)
    written(page, lambda: page.click(WRITE))
    assert page.locator("#verdict li").all_text_contents() == lines
    page.fill("#original", "Another.")
    expect(page.locator("#verdict")).to_be_empty()
    expect(page.locator("#rewritten")).to_be_empty()


def test_an_error_names_the_model_and_not_its_path(reviews):
    body = {"text": "Hi.", "control_code": "Poe"}
    refusal = httpx.post(f"{reviews}/v1/rewrite", json=body, headers={"x-forwarded-for": "192.0.2.1"}).json()
    assert refusal["error"]["message"].startswith("critic has not learned to rewrite.")


def test_a_ranking_belongs_to_the_text_shown(page, reviews):
    def compare(text):
        page.fill("#text", text)
        with page.expect_request("**/v1/attribute"):
            page.click("#attribute button")

    page.goto(reviews)
    compare("wave")
    expect(page.locator("#ranking")).to_contain_text("too short")
    page.fill("#text", "waves")
    expect(page.locator("#ranking")).to_be_empty()

    held = []
    page.route("**/v1/attribute", lambda route: held.append(route), times=1)
    compare("wave")
    compare("a text that is long enough")
    expect(page.locator("#ranking")).to_contain_text("The shares compare")
    held[0].fulfill(json=httpx.post(f"{reviews}/v1/attribute", json={"text": "wave"}).json())
    page.wait_for_timeout(200)
    assert "The shares compare" in page.locator("#ranking").text_content()


def test_a_failure_keeps_the_samples_and_says_what_to_do_beside_its_button(page, url):
    page.goto(url)
    before = written(page, lambda: page.click(WRITE))
    for failure, advice in (
        (lambda route: route.abort(), "Check that ctrl-ft serve is running, and"),
        (lambda route: route.fulfill(status=502, body="<html>"), "A proxy answered 502"),
    ):
        page.route("**/v1/completions", failure)
        page.click(WRITE)
        expect(page.locator(ALERT)).to_contain_text(advice)
        assert page.locator("article .text").all_text_contents() == list(before.values())
    assert abs(page.locator(ALERT).bounding_box()["y"] - page.locator(WRITE).bounding_box()["y"]) < 130

    held = []
    page.route("**/v1/completions", lambda route: held.append(route))
    with page.expect_request("**/v1/completions"):
        page.click(WRITE)
    expect(page.locator(STATUS)).to_contain_text("Waiting")
    page.click("#stop")
    expect(page.locator(STATUS)).to_have_text("Stopped.")
    expect(page.locator("#stop")).to_be_disabled()


def test_compare_ranks_says_when_a_text_is_too_short_and_leaves_no_stale_ranking(page, url):
    def compare(text):
        page.fill("#text", text)
        page.click("#attribute button")

    page.goto(url)
    compare("1024 365 42 86400 99 7 31415 2718 42")
    expect(page.locator("#ranking span").first).to_have_text("Sums")
    expect(page.locator("#ranking")).not_to_contain_text("too short")
    expect(page.locator("#ranking span").first).to_be_in_viewport()
    compare("wave")
    expect(page.locator("#ranking")).to_contain_text("too short")
    compare("a" * 40_000)
    expect(page.locator("#attribute [role=alert]")).to_contain_text("Send a part")
    expect(page.locator("#ranking")).to_be_empty()
    page.fill("#text", "a")
    expect(page.locator("#attribute [role=alert]")).to_be_empty()


@pytest.mark.parametrize("page", [1280, 375], indirect=True)
def test_results_and_errors_come_into_view_the_length_is_set_and_a_reload_keeps_the_prompt(page, url):
    page.set_viewport_size({"width": page.viewport_size["width"], "height": 400})
    page.goto(url)
    page.fill("#prompt", "wh")
    page.reload()
    expect(page.locator("#prompt")).to_have_value("wh")
    written(page, lambda: page.press("#prompt", "Control+Enter"))
    expect(page.locator("article h3").first).to_be_in_viewport()
    assert len(written(page, lambda: page.get_by_role("slider", name="Length").fill("8"))["Sea"]) == 2 + 8

    page.route("**/v1/completions", lambda route: route.abort())
    page.press("#prompt", "Control+Enter")
    expect(page.locator(ALERT)).to_contain_text("does not answer")
    expect(page.locator(ALERT)).to_be_in_viewport()


def test_a_stopped_card_says_so_and_a_silent_server_is_given_up(page, url):
    page.clock.install()
    page.goto(url)
    page.get_by_role("slider", name="Length").fill("512")
    page.locator("article").first.wait_for()
    page.evaluate("document.getElementById('stop').click()")
    expect(page.locator("article", has_text="Stopped before its end").first).to_be_visible()

    held = []
    page.route("**/v1/completions", lambda route: held.append(route))
    with page.expect_request("**/v1/completions"):
        page.click(WRITE)
    page.clock.fast_forward(121_000)
    expect(page.locator(ALERT)).to_contain_text("sent nothing for 120 seconds")
    expect(page.locator("#stop")).to_be_disabled()


@pytest.mark.slow
def test_a_key_then_600_codes_then_a_restart_with_attributes(page):
    with serving_here(random_model(names=[f"c{number}" for number in range(600)]), api_key="clé東") as url:
        page.goto(url)
        expect(page.locator("#login")).to_be_visible()
        assert not "".join(page.locator("[role=alert]").all_text_contents())
        page.fill("#key", "wrong")
        page.press("#key", "Enter")
        expect(page.locator("#login [role=alert]")).to_contain_text("key is wrong")
        page.click(WRITE)
        expect(page.locator(ALERT)).to_contain_text("key is wrong")
        page.fill("#key", "clé東")
        page.press("#key", "Enter")
        expect(page.locator("#login")).to_be_hidden()
        assert not "".join(page.locator("[role=alert]").all_text_contents())
        assert len(written(page, lambda: page.click(WRITE))) == 11
        expect(page.locator("#picked")).to_contain_text("10 of 600")
        page.fill("#filter", "C599")
        assert "c599" in written(page, lambda: page.locator("#chips button").click())

    source = random_model(names=["yelp", "imdb", "good", "bad"])
    columns = {"site": Column(("yelp", "imdb")), "mood": Column(("good", "bad"))}
    source = dataclasses.replace(source, stored_codes=source.codes.with_columns(columns))
    with serving_here(source, port=int(url.rpartition(":")[2])):
        assert list(written(page, lambda: page.click(WRITE)))[:2] == ["yelp", "imdb"]
        cards = written(page, lambda: page.select_option("[name=mood]", "bad"))
        assert list(cards) == ["yelp+bad", "imdb+bad", "50% yelp + 50% imdb, bad"]
        assert list(written(page, lambda: page.select_option("#compared", "mood")))[:2] == ["good", "bad"]
