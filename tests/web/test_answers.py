"""The verdict, a device's page, the bill and the suspects in a browser, each compared with its command."""

import json
import re
from datetime import timedelta
from zoneinfo import ZoneInfo

import pytest
from playwright.sync_api import expect

from devledger.api.model import format_time, now
from devledger.web import answers, export
from tests.support import commands
from tests.web import incident, scene
from tests.web.browser import chromium, serving, tab
from tools.manifests import ROOT

END = format_time(now())
TODAY = now().astimezone(ZoneInfo("Asia/Tokyo")).date()
FIRST_DAY, LAST_DAY = TODAY - timedelta(days=3), TODAY - timedelta(days=1)


def run(*arguments):
    done = commands.run(*arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def folder(saved, tmp_path_factory):
    """Has the saved incident, its prices, and the exports."""
    folder = tmp_path_factory.mktemp("incident")
    dump = scene.save(folder / "saved.json", incident.objects())
    (folder / "prices.yaml").write_text(incident.PRICES)
    (folder / "bad.yaml").write_text(incident.PRICES.replace("1234.50", "-1"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(export, "SECONDS_FOR_A_KIND", 600)  # A busy machine must not change what the files have.
        prices = ("--prices", folder / "prices.yaml")
        run("ui", "--histories", dump, *prices, "--until", END, "--export", folder / "all.html")
        run("ui", "--histories", dump, "-n", "vision", "--export", folder / "vision.html")
        # With these limits, the simulated fleet is too large for a file.
        patch.setattr(answers, "MAX_TIMELINE_ROWS", 60)
        patch.setattr(export, "MAX_ANSWERS_OF_A_KIND", 1)
        run("ui", "--histories", saved, "--export", folder / "large.html")
    return folder


@pytest.fixture(scope="module")
def printed(folder, saved):
    """What the commands print. They run before the browser takes this thread's event loop."""
    dump = ("--histories", folder / "saved.json")
    bill = ("usage", *dump, "--prices", folder / "prices.yaml", "-o", "csv")
    days = ("--since", FIRST_DAY, "--until", TODAY, "--timezone", "Asia/Tokyo")
    return {
        "why": json.loads(run("why", incident.JOB, *dump, "-o", "json")),
        "describe": json.loads(run("describe", incident.BROKEN.id, *dump, "-o", "json")),
        "bill of days": run(*bill, "--by", "label:app,model", *days),
        "exported bill": run(*bill, "--by", "label:app,model", "--until", END),
        "bad prices": [commands.run(name, *dump, "--prices", folder / "bad.yaml") for name in ("usage", "ui")],
        "suspects": json.loads(run("suspects", "--histories", saved, "-o", "json")),
    }


@pytest.fixture(scope="module")
def browser(has_chromium, printed):
    with chromium() as started:
        yield started


@pytest.fixture(scope="module")
def served(folder):
    with serving("--histories", folder / "saved.json", "--prices", folder / "prices.yaml") as ui:
        yield ui.address


@pytest.fixture(params=["served", "exported"])
def address(request, served, folder):
    return served if request.param == "served" else (folder / "all.html").as_uri()


@pytest.fixture
def page(browser):
    with tab(browser) as opened:
        yield opened


def rows(page, table):
    return page.get_by_role("table", name=table, exact=True).locator("tbody tr")


def shorten_id(sentence):
    return sentence.replace(incident.BROKEN.id, incident.BROKEN.id[:12])


def download_csv(page):
    with page.expect_download() as started:
        page.get_by_role("button", name="Download CSV").click()
    return started.value.path().read_bytes()


def test_a_search_leads_to_the_verdict_and_on_to_the_cards_life(page, address, printed):
    page.goto(address)
    page.keyboard.press("/")
    page.keyboard.type("customer-support\n")
    page.get_by_role("link", name="Why?").first.click()
    expect(page.locator("h1")).to_have_text(f"Pod/{incident.POD}")
    verdict = page.get_by_role("region", name="Verdict")
    verdict.get_by_role("link", name=incident.JOB).click()

    diagnosis = printed["why"]
    expect(page.locator("h1")).to_have_text(incident.JOB)
    expect(verdict.get_by_role("heading")).to_have_text(f"✕Hardware{shorten_id(diagnosis['summary'])}")
    failure, error, *_ = map(shorten_id, diagnosis["evidence"])
    expect(verdict.get_by_role("listitem")).to_contain_text([failure.partition(" at ")[0], error])
    expect(verdict).not_to_contain_text(re.compile(r"\d\d:\d\d:\d\dZ"))  # The page says that its times are local.
    steps = page.get_by_role("region", name="What to run next").locator("code")
    expect(steps).to_contain_text([step["command"].partition(" --histories")[0] for step in diagnosis["nextSteps"]])

    verdict.get_by_title(incident.BROKEN.id).click()
    expect(page.locator("h1")).to_have_text(incident.BROKEN.id)
    expect(page.get_by_role("region", name="Summary")).to_contain_text(re.compile("Unhealthy.*Cordoned.*RMA-4711"))
    messages = [shorten_id(event["message"]) for event in reversed(printed["describe"]["events"])]
    expect(rows(page, "Life story").locator("td:last-child")).to_have_text(messages)
    expect(rows(page, "Life story").locator(".badge")).to_contain_text(["Tested", "Cordoned", "Hardware error"])
    expect(rows(page, "Holds")).to_contain_text([f"vision/{incident.POD}", "speech/earlier-0"])


def test_a_mig_device_shows_its_holder_and_leads_to_its_gpu(page, address):
    page.goto(address)
    page.get_by_role("link", name=incident.SLICES[0]).click()
    users = [re.compile("speech/notebook-0.*Holds itIdle since"), re.compile("outside any podminer, PID 4242")]
    expect(rows(page, "Holders and users")).to_have_text(users)
    expect(page.get_by_role("region", name="Latest holds", exact=True).locator("tbody tr")).to_have_count(1)
    of_gpu = page.get_by_role("region", name="Latest holds of the whole card").locator("tbody tr")
    expect(of_gpu).to_contain_text(["search/neighbour-0", "speech/notebook-0"])

    page.get_by_role("region", name="Summary").get_by_title(incident.SPLIT.id).click()
    expect(page.locator("h1")).to_have_text(incident.SPLIT.id)
    expect(rows(page, "Holders and users").first).to_contain_text("speech/notebook-0")
    expect(rows(page, "Holds")).to_have_count(2)


def test_a_bill_of_some_days_in_another_zone_downloads_as_the_command_prints_it(page, served, printed):
    page.goto(f"{served}#/usage")
    page.get_by_label("Grouping", exact=True).select_option("By label app")
    page.get_by_label("Second grouping").select_option("Then by model")
    page.get_by_label("Time zone").select_option("Asia/Tokyo")
    expect(page.locator(".ends")).to_contain_text("Asia/Tokyo")
    page.get_by_label("First day").fill(str(FIRST_DAY))
    expect(page.get_by_label("Period", exact=True)).to_have_value("Custom period")
    page.get_by_label("Last day").fill(str(LAST_DAY))
    expect(page.locator(".ends")).not_to_contain_text("now")
    expect(page.get_by_role("columnheader").first).to_have_text("Label app")
    assert download_csv(page) == printed["bill of days"].encode()


def test_a_missing_price_is_not_zero_and_an_export_has_the_same_csv(page, folder, printed):
    page.goto(f"{(folder / 'all.html').as_uri()}#/usage")
    expect(rows(page, "Usage").filter(has_text="vision")).to_contain_text("9,876.00")  # 8 hours at 1,234.50.
    expect(rows(page, "Usage").filter(has_text="search")).to_contain_text("No price")
    expect(page.get_by_role("region", name="Total")).to_contain_text("Not known, because some rows have no price")
    expect(rows(page, "Usage").filter(has_text="speech")).to_contain_text(re.compile(r"at least [34]\.\d{3}"))
    expect(rows(page, "Usage").filter(has_text="vision")).to_contain_text("Not measured")
    expect(page.get_by_text("No price matches Tesla T4")).to_be_visible()

    page.get_by_label("Grouping", exact=True).select_option("By label app")
    page.get_by_label("Second grouping").select_option("Then by model")
    expect(page.get_by_role("columnheader").nth(1)).to_have_text("Model")
    csv = download_csv(page)
    assert csv == printed["exported bill"].encode()
    assert b"'=llm" in csv


def test_a_bad_price_file_gets_the_same_line_as_from_usage(printed):
    from_usage, from_ui = printed["bad prices"]
    assert "-1 is negative" in from_usage.stderr
    assert (from_ui.returncode, from_ui.stderr) == (2, from_usage.stderr)


def test_a_suspects_link_keeps_the_period_and_shows_the_holds_that_were_counted(page, saved):
    with serving("--histories", saved) as ui:
        page.goto(f"{ui.address}#/suspects?since=40h")
        counts = re.search(r"(\d+) of (\d+) ended holds", page.get_by_role("article").inner_text())
        failed, ended = map(int, counts.groups())
        page.get_by_role("link", name="See everything that ran on it").click()
        expect(page.locator("h1")).to_have_text(scene.BAD)
        assert "since=40h" in page.url
        expect(page.locator(".heading")).to_contain_text(f"{failed} failed")
        expect(rows(page, "Holds").filter(has_not_text="Running")).to_have_count(ended)


def test_a_large_export_has_all_of_a_suspects_holds_and_gives_the_command_for_what_it_lacks(page, folder, printed):
    large = (folder / "large.html").as_uri()
    page.goto(f"{large}#/suspects")
    page.get_by_role("link", name="Only the failures").click()
    expect(rows(page, "Holds")).to_have_count(printed["suspects"][0]["failed"])

    page.get_by_role("link", name="Why?").last.click()
    expect(page.locator("h1")).to_contain_text("Pod/")
    expect(page.locator(".blank code")).to_have_text(re.compile(r"devledger why pod/[\w-]{36} -n \w+"))
    page.get_by_role("link", name="Fleet").click()
    page.get_by_role("link", name=scene.CORDONED).click()
    expect(page.locator(".portrait")).to_contain_text("RMA-123")
    expect(page.locator(".blank code")).to_have_text(f"devledger describe {scene.CORDONED}")
    page.goto(f"{large}#/usage?by=device,node")
    expect(page.locator(".blank code")).to_contain_text("devledger usage --by device,node --until")


def test_a_tenants_export_has_its_verdict_but_no_cordon_and_no_other_pod(page, folder):
    page.goto(f"{(folder / 'vision.html').as_uri()}#/why?name={incident.JOB}")
    page.get_by_role("region", name="Verdict").get_by_title(incident.BROKEN.id).click()
    expect(rows(page, "Life story")).to_have_text(re.compile("Hardware error.*Xid 79"))
    expect(rows(page, "Holds")).to_contain_text([incident.POD])
    expect(page.get_by_text("You may read only your own holds")).to_be_visible()
    expect(page.locator("main")).not_to_contain_text(re.compile("RMA-4711|speech"))


@pytest.mark.parametrize(
    ("view", "text"),
    [
        ("why?name=Job/absent", 'No pod or owner "Job/absent" is known'),
        ("why?name=a/b/c", "write it like train-0 or Job/train"),
        ("device?name=absent", "No device that you may see has this name"),
        ("device?name=GPU-", "devices; name one of"),
        ("usage?by=colour", 'by: "colour" is not namespace, device'),
    ],
)
def test_a_wrong_name_is_explained(page, served, view, text):
    page.goto(f"{served}#/{view}")
    expect(page.locator(".blank")).to_contain_text(text)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_answers_fit_a_phone_and_are_legible(browser, folder, scheme):
    find_weakest_contrast = (ROOT / "tests/web/contrast.js").read_text()
    views = (f"why?namespace=vision&name={incident.JOB}", f"device?name={incident.BROKEN.id}", "usage?by=node,model")
    with tab(browser, viewport={"width": 360, "height": 740}, color_scheme=scheme) as page:
        for view in views:
            page.goto("about:blank")
            page.goto(f"{(folder / 'all.html').as_uri()}#/{view}")
            expect(page.locator("main table").first).to_be_visible()
            assert page.evaluate("document.documentElement.scrollWidth") == 360, view
            contrast, text = page.evaluate(find_weakest_contrast)
            assert contrast >= 4.5, (view, text)
