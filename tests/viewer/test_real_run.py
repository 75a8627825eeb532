"""The viewer on a real run of several turns, which was killed twice at its last step and resumed each time."""

import re
import shutil
import signal
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from selenium.webdriver import ActionChains

from longrein.runs.folder import RunFolder
from tests.cli.commands import longrein, result_of
from tests.tiny import write_chat_model
from tests.viewer.browser import Page, browsing, viewing

pytestmark = pytest.mark.product
CONFIG = """\
model: ./model
out: run
precision: fp32
env: {kind: doomed.py:Doomed}
agent: {prompts: {system: ""}}
rollout: {tasks_per_step: 2, group_size: 8, max_reply_tokens: 8}
learner: {steps: 4, lr: 0.02}
validation: {every: 2, group_size: 2}
checkpoint: {every: 2}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It has the finished run, and a copy from after each kill. The environment was edited after the first."""
    folder = tmp_path_factory.mktemp("project")
    write_chat_model(folder / "model")
    (folder / "job.yaml").write_text(CONFIG)
    source = Path(__file__).with_name("doomed.py").read_text()
    for moment, edit in (("checkpoint", ""), ("validation", "# edited\n")):
        (folder / "doomed.py").write_text(source + edit)
        (folder / "doom").write_text(moment)
        killed = longrein(folder, "train", "job.yaml")
        assert killed.returncode == -signal.SIGKILL, killed.stderr
        shutil.copytree(folder / "run", folder / f"in-{moment}")
    (folder / "doom").write_text("")
    result_of(folder, "train", "job.yaml")
    return folder


@pytest.fixture(scope="module")
def opened(folder):
    with browsing(folder, "run", "in-checkpoint", "in-validation") as page:
        yield page


@pytest.fixture
def page(opened):
    yield opened
    opened.assert_clean()


@pytest.mark.parametrize(
    ("run", "status", "standing"),
    [
        (0, "finished", "This run has finished, at step 4 of 4"),
        (1, "stopped", "before that step's checkpoint was whole"),
        (2, "stopped", "before that step's validation had ended"),
    ],
)
def test_every_page_has_the_true_status(page, run, status, standing):
    page.go("summary", run)
    assert standing in page.texts(".standing")[0]
    assert ("There is no held-out reward after step 2" in page.texts(".course")[0]) == (status == "stopped")
    for tab in page.all("nav a"):
        tab.click()
        page.says("nav [aria-current=true]", tab.text)
        assert page.texts("#state .tag") == [status]
        assert page.driver.title.startswith(f"{tab.text} · ")


def test_an_episode_that_the_resume_discarded_says_so(page, folder):
    with RunFolder(folder / "in-checkpoint").reading() as database:
        [(id,)] = database.select("SELECT MAX(id) FROM episodes")
    page.go(f"episode?id={id}")
    assert "A resume discarded it" in page.texts(".story")[0]
    assert (len(page.all(".message.assistant")), len(page.all(".filters a.tag"))) == (3, 8)
    assert len(page.all(".filters a.tag[aria-current=true]")) == 1


def test_what_changed_at_the_resume_is_marked_on_the_curves(page, folder):
    page.go("summary")
    assert "The run was changed after step 2, so" in page.texts(".course")[0]
    page.all(".course a")[0].click()
    assert (
        page.until("main[aria-busy=false] .changes li")[0] == f"After step 2: run, {folder / 'doomed.py'} was edited."
    )
    layouts = (
        "return [...document.querySelectorAll('.plot')].slice(0, 2).map((plot) => plot.layout.shapes.map((s) => s.x0))"
    )
    assert page.js(layouts) == [[2.5, 2.5], [2.5]]
    ActionChains(page.driver).move_to_element(page.all(".annotation-text")[-1]).perform()
    page.says(".hovertext", "doomed.py was edited")


def test_an_overlay_says_what_compare_says(page, folder):
    compared = result_of(folder, "compare", "run", "in-checkpoint")
    page.go("curves")
    assert page.texts(".run .tag") == ["finished", "stopped", "stopped"]
    said = page.texts(".run")[1]
    figures = [float(said.split(words)[1].split()[0].rstrip(".")) for words in ("The difference is ", "p = ")]
    assert figures == pytest.approx([compared["difference"], compared["p_value"]], rel=0.06)
    assert re.search(
        f"On 8 held-out tasks .* better on {compared['better']} tasks? and worse on {compared['worse']}", said
    )


def test_each_segment_of_the_results_opens_the_episodes_that_it_counts(page):
    page.go("curves")
    segments = page.js("return document.querySelectorAll('.plot')[1].data.map(({name, x, y}) => [name, x[0], y[0]])")
    assert len(segments) > 1
    for number, (name, step, share) in enumerate(segments):
        page.until("main[aria-busy=false] #curves")
        bar = page.all("[data-key=zoom1] .trace.bars")[number].find_element("css selector", ".point path")
        ActionChains(page.driver).move_to_element(bar).perform()
        page.says(".hovertext", name)
        ActionChains(page.driver).click().perform()
        results = page.until("main[aria-busy=false] .list tbody td:nth-child(5)")
        assert (len(results), all(name in result for result in results)) == (share * 16, True)
        assert set(page.texts(".list tbody td:nth-child(3)")) == {str(step)}
        page.driver.back()


def test_an_open_tab_follows_a_viewer_that_is_started_again_with_other_runs(opened, folder):
    def held_out_steps():
        traces = page.js("return document.querySelector('.plot')?.data ?? []")
        return [(trace["name"], trace["x"]) for trace in traces if "held-out" in trace["name"]]

    shutil.copytree(folder / "in-checkpoint", folder / "other")
    whole, short = ("run, held-out", [0, 2, 4]), ("other, held-out", [0, 2])
    with viewing(folder, "run", "other") as url:
        page = Page(opened.driver, url)
        page.go("curves")
        assert held_out_steps() == [whole, short]
    page.says("#state", "the server does not answer")
    with viewing(folder, "other", "run", port=urlsplit(url).port):
        page.wait(lambda: held_out_steps() == [short, whole])
        assert page.driver.title == "Curves · run · longrein"
        (folder / "other").rename(folder / "moved")
        page.says(".run", "other is not a run folder")
        page.wait(lambda: held_out_steps() == [whole])
        assert page.texts("#state .tag") == ["finished"]
        page.driver.get("about:blank")
    assert all(entry["source"] == "network" for entry in page.driver.get_log("browser"))


def test_a_branch_shows_its_parent_its_fork_and_its_departure(tmp_path):
    write_chat_model(tmp_path / "model")
    (tmp_path / "job.yaml").write_text(CONFIG)
    source = (Path(__file__).parents[1] / "stairs.py").read_text()
    (tmp_path / "stairs.py").write_text(source.replace('{self.climbed}."', '{self.climbed} <b>{id(self)}</b>."'))
    settings = ["env={kind: 'stairs.py:Stairs', height: 8}", "algorithm.branch.kind=backplay", "learner.lr=1e-4"]
    result_of(tmp_path, "train", "job.yaml", *settings, "learner.steps=6")
    with RunFolder(tmp_path / "run").reading() as database:
        of_reference = database.select("SELECT episode FROM parents WHERE step IS NULL")[0][0]
        id, step, calls = database.select("SELECT episode, step, calls FROM parents WHERE step > 0")[0]
    with browsing(tmp_path, "run") as page:
        page.go(f"episode?id={of_reference}")
        assert page.texts(".descent p") == [
            "It starts from 4 calls of the reference solution, which are not trained on."
        ]
        page.go(f"episode?id={id}")
        assert page.texts(".descent summary") == ["It departed at call 2, in message 3 (user)"]
        assert len(page.all(".tag.replayed")) == calls
        assert page.all(".fork + .message.assistant") and not page.all(".fork ~ .message .replayed, .descent b")
        replies = "return [...document.querySelectorAll('.assistant .parsed')].map((each) => each.textContent)"
        replayed = page.js(replies)[:calls]
        page.all(".descent a")[0].click()
        page.says("h1 .quiet", f"step {step}")
        assert page.js(replies)[:calls] == replayed
        page.go("summary")
        assert "departed from their parent" in page.texts("main")[0]
        page.assert_clean()
