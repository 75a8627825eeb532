// Picks the view that the address names, and keeps it up to date.

import { curves } from "./curves.js";
import { episode, group } from "./episode.js";
import { episodes } from "./episodes.js";
import { address, ask, count, h, here } from "./page.js";
import { tasks } from "./tasks.js";

const VIEWS = { curves, tasks, episodes, episode, group };
const TABS = { curves: "Curves", tasks: "Tasks", episodes: "Episodes" };
const PULSE = 2000;
const [main, nav, picker, status] = ["main", "nav", "#run", "#state"].map((name) => document.querySelector(name));

const runs = await (await fetch("api/runs")).json();
let refresh, known;

/** A view fills its element, and may give a function that brings it up to date. */
async function show() {
  const { view, query } = here();
  const tab = view in TABS ? view : "episodes";
  const element = h("div", { id: view });
  nav.replaceChildren(...Object.entries(TABS).map(([name, text]) => h("a", { href: address(name), ariaCurrent: name === tab }, text)));
  picker.value = query.run;
  main.querySelectorAll(".js-plotly-plot").forEach((plot) => Plotly.purge(plot));
  main.replaceChildren(element);
  main.ariaBusy = true;
  refresh = null;
  try {
    const update = await VIEWS[view](element, query, runs);
    if (element.isConnected) refresh = update;
  } catch (error) {
    element.replaceChildren(h("p.error", {}, error.message));
    if (element.isConnected) refresh = show;
  }
  if (element.isConnected) main.ariaBusy = false;
}

async function pulse() {
  try {
    const states = await Promise.all(runs.map((_, run) => ask(run, "state")));
    const { step, episodes } = states[here().query.run] ?? states[0];
    status.textContent = `step ${count(step)}, ${count(episodes)} episodes`;
    const before = known;
    known = JSON.stringify(states);
    if (before && before !== known) await refresh?.();
  } catch (error) {
    status.textContent = `Not up to date: ${error.message}`;
    known = "lost";
  }
  setTimeout(pulse, PULSE);
}

picker.append(...runs.map((name, value) => h("option", { value }, name)));
picker.onchange = () => (location.hash = address(here().view in TABS ? here().view : "episodes", { run: picker.value }));
addEventListener("hashchange", show);
pulse();
show();
