import pytest

from longrein.runs.folder import RunFolder
from tests.records import episode
from tests.viewer.browser import browsing
from tests.viewer.sample import MARKUP, write_large_run, write_run

pytestmark = pytest.mark.product
OTHER = "<b>other"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    write_run(folder / "first")
    write_large_run(folder / OTHER, steps=30)
    return folder


@pytest.fixture(scope="module")
def opened(folder):
    with browsing(folder, "first", OTHER) as page:
        yield page


@pytest.fixture
def page(opened):
    """Whatever a test does, no text becomes markup and the console stays empty."""
    yield opened
    assert not opened.all("main img, main script, main b, header b, .error")
    assert opened.driver.execute_script("return window.pwned") is None
    assert opened.driver.get_log("browser") == []


def test_runs_are_overlaid_and_a_new_step_appears_by_itself(page, folder):
    page.go("curves")
    assert page.texts(".wide .legendtext") == ["first, training", "first, held-out", f"{OTHER}, training"]
    assert {"max_calls", "void", "sampling", "learning"} < set(page.texts(".legendtext"))
    page.until("#state", lambda texts: texts == ["step 1, 9 episodes"])
    with RunFolder(folder / OTHER).writing("train") as database:
        database.add(31, [episode(1, split="val", step=31)], {"val_reward": 0.7})
    page.until(".wide .legendtext", lambda texts: f"{OTHER}, held-out" in texts)


def test_a_cell_of_the_grid_leads_to_its_episodes(page):
    page.go("tasks")
    assert page.texts(".grid .tag") == ["never solved", "solved", "forgotten"]
    page.all(".cell a")[3].click()
    assert page.until(".list tbody td")[:4] == ["learned", "held-out", "2", "1.00"]


def test_episodes_are_paged_and_searched(page):
    page.go("episodes?run=1&split=train")
    page.all("main button")[0].click()
    page.until(".list tbody tr", lambda rows: len(rows) == 200)
    page.all("[name=text]")[0].send_keys("<1/7>\n")
    page.until("main p.quiet", lambda texts: texts == ["1 found in 3,000 of 3,000 episodes"])
    page.all(".list .name a")[0].click()
    assert page.until(".assistant .parsed") == ["<1/7>"]


def test_a_conversation_shows_branches_tool_calls_tokens_and_the_grading_as_text(page):
    page.go("episode?id=1")
    assert page.texts(".branch > summary") == [
        "A subagent or side call: branch 2 starts afresh",
        "Back in branch 1",
        "History compacted or replaced: branch 3 keeps 1 earlier message",
    ]
    assert page.texts(".tool-call pre") == [f"Find the bug. {MARKUP}"]
    assert page.texts(".added") == ["+    return text.split()\n"]
    page.until(".sampled", lambda texts: MARKUP in texts)
    assert len({token.value_of_css_property("background-color") for token in page.all(".sampled .token")[:7]}) == 7
    page.all("[name=tokens]")[0].click()
    assert ("So split on any space." in page.all("article")[0].text, page.all(".sampled")[0].is_displayed()) == (
        True,
        False,
    )
    assert page.all("main")[0].text.count(MARKUP) == 7


def test_the_best_and_the_worst_of_a_group_stand_side_by_side(page):
    page.go("group?id=3")
    best, worst = page.all("article")
    assert (best.text[:16], worst.text[:17]) == ("Best reward 1.00", "Worst reward 0.00")
    assert best.location["y"] == worst.location["y"]
