// Picks the view that the address names, keeps it up to date, and keeps the reader's place in it.

import { curves } from "./curves.js";
import { episode, group } from "./episode.js";
import { episodes } from "./episodes.js";
import { address, ask, count, counted, get, h, here, note } from "./page.js";
import { summary } from "./summary.js";
import { tasks } from "./tasks.js";

const VIEWS = new Map(Object.entries({ summary, curves, tasks, episodes, episode, group }));
const TABS = { summary: "Summary", curves: "Curves", tasks: "Tasks", episodes: "Episodes" };
const PULSE = 2000;
const [main, nav, picker, name, status, trouble] = ["main", "nav", "#run", "#name", "#state", "#trouble"].map((id) => document.querySelector(id));

let runs, update, known, pause;

/** A view fills its element, and may give a function that brings it up to date. That gets the cause: filter or run. */
async function show() {
  const { view, query } = here();
  const element = h("div", { id: VIEWS.has(view) ? view : "" });
  main.querySelectorAll(".js-plotly-plot").forEach((plot) => (plot.layout && Plotly.Fx.unhover(plot), Plotly.purge(plot)));
  main.replaceChildren(element);
  [main.ariaBusy, update] = [true, null];
  trouble.replaceChildren();
  drawTabs();
  try {
    runs ??= await get("api/runs");
    picker.replaceChildren(...runs.map((text, value) => h("option", { value }, text)));
    [picker.value, picker.hidden, name.textContent] = [query.run, runs.length < 2, runs[query.run] ?? ""];
    name.hidden = !picker.hidden && name.textContent.length < 24; // The list has room for a short name.
    if (!picker.value) throw new Error(`There is no run "${query.run}". Choose a page above.`);
    if (!VIEWS.has(view)) throw new Error(`There is no page "${view}". Choose one above.`);
    const own = await VIEWS.get(view)(element, runs, attempt);
    if (!element.isConnected) return;
    update = own;
    const mark = [...main.querySelectorAll("[data-key]")].find((each) => each.dataset.key === query.at);
    scrollTo(0, mark ? scrollY + mark.getBoundingClientRect().top - Number(query.top ?? 0) : 0);
  } catch (error) {
    if (!element.isConnected) return;
    element.replaceChildren(h("p.error", { role: "alert" }, error.message));
    update = show;
  }
  main.ariaBusy = false;
}

/** What fails here leaves the page as it is, under a message. */
async function attempt(work) {
  try {
    await work();
    trouble.replaceChildren();
  } catch (error) {
    trouble.replaceChildren(h("p.error", {}, error.message));
  }
}

/** A tab leads back to where the reader was in it. */
function drawTabs() {
  const { view, query } = here();
  const run = runs && !(query.run in runs) ? 0 : query.run;
  if (view in TABS) sessionStorage[`${query.run} ${view}`] = location.hash || address(view);
  if (!nav.children.length) nav.append(...Object.values(TABS).map((text) => h("a", {}, text)));
  Object.keys(TABS).forEach((tab, place) => {
    const href = (tab !== view && sessionStorage[`${run} ${tab}`]) || address(tab, { run });
    Object.assign(nav.children[place], { href, ariaCurrent: tab === (["episode", "group"].includes(view) ? "episodes" : view) });
  });
}

function notePlace() {
  clearTimeout(pause);
  if (main.ariaBusy === "true") return;
  const mark = scrollY > 0 && [...main.querySelectorAll("[data-key]")].find((each) => each.getBoundingClientRect().bottom > 60);
  const [at, top] = mark ? [mark.dataset.key, String(Math.round(mark.getBoundingClientRect().top))] : ["", ""];
  if (at !== (here().query.at ?? "") || top !== (here().query.top ?? "")) note({ at, top });
}

async function pulse() {
  try {
    const states = await Promise.all((runs ??= await get("api/runs")).map((_, run) => ask(run, "state")));
    const { step, episodes } = states[here().query.run] ?? states[0];
    status.textContent = `${step ? `step ${count(step)}, ` : ""}${counted(episodes, "episode")}`;
    const before = known;
    known = JSON.stringify(states);
    if (before && before !== known) await attempt(() => update?.("run"));
  } catch {
    status.textContent = "Not up to date: the server does not answer.";
    known = "lost";
  }
  setTimeout(pulse, PULSE);
}

history.scrollRestoration = "manual";
picker.onchange = () => (location.hash = address(here().view in TABS ? here().view : "episodes", { run: picker.value }));
addEventListener("hashchange", show);
addEventListener("noted", drawTabs);
addEventListener("filtered", () => attempt(() => (update ?? show)("filter")));
addEventListener("scroll", () => (clearTimeout(pause), (pause = setTimeout(notePlace, 150))));
addEventListener("click", notePlace, { capture: true });
matchMedia("(prefers-color-scheme: dark)").onchange = () => here().view === "curves" && attempt(() => update?.("run"));
pulse();
show();
