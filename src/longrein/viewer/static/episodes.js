// The list of episodes, filtered and searched.

import { address, ask, change, choice, field, h, here, note } from "./page.js";
import { redraw } from "./place.js";
import { count, counted, decimal, OUTCOMES, RESULTS, SPLITS, standing, steps } from "./words.js";

const COLUMNS = ["Task", "Split", "Step", "Reward", "Result", "Calls", "Tokens", "Seconds", ""];
const FLAGS = {
  "": "any",
  cut: "a cut reply",
  unparsed: "a malformed call",
  refused: "a refused request",
  tool_error: "a tool error",
  branch: "a parent",
  departure: "a departure",
  missed_fork: "a missed fork",
};
const VERDICTS = ["graded", "grader_error", "tampered", "no_result", "test_timeout", "test_out_of_memory", "empty_patch", "bad_patch", "skipped"];
const [PAGE, SCREEN] = [100, 40];
const anyOf = (names) => ({ "": "all", ...Object.fromEntries(names.map((name) => [name, name])) });

function filters() {
  const results = Object.entries(RESULTS).map(([name, { label, cause }]) => [name, cause ? `failed: ${label}` : label]);
  return [
    field("Search", "text", { type: "search", placeholder: "messages, tests, patches", size: 24 }),
    field("Task", "task", { placeholder: "part of an id, or fix-*", size: 18 }),
    choice("Split", "split", { "": "all", ...SPLITS }),
    field("Steps from", "first", { type: "number", min: 0 }),
    field("to", "last", { type: "number", min: 0 }),
    choice("Result", "result", { "": "all", passed: "passed", failed: "failed", ...Object.fromEntries(results) }),
    choice("Outcome", "outcome", anyOf(Object.keys(OUTCOMES))),
    choice("Verdict", "verdict", anyOf(VERDICTS)),
    choice("With", "flag", FLAGS),
    choice("Order", "order", { newest: "newest", best: "best", worst: "worst" }, "newest"),
  ];
}

function row(episode) {
  const { id, task, split, step, result, calls, tokens, seconds, snippet } = episode;
  const { label, cause } = RESULTS[result];
  const found = snippet && h("div.snippet", {}, h("span.quiet", {}, `${snippet.place}: `), snippet.before, h("mark", {}, snippet.match), snippet.after);
  const cells = [
    SPLITS[split],
    step,
    h(`span.tag.${standing(episode)}`, {}, decimal(episode.reward)),
    cause ? ["failed", h("span.quiet", {}, ` (${label})`)] : label,
    calls,
    count(tokens),
    seconds.toFixed(1),
    h("a", { href: address("group", { id }) }, "best and worst"),
  ];
  return h("tr", { key: id }, h("td.name", {}, h("a", { href: address("episode", { id }) }, task), found), cells.map((cell) => h("td", {}, cell)));
}

export async function episodes(element, { attempt }) {
  const [total, rows, more] = [h("p.quiet", { role: "status" }), h("tbody"), h("button", { hidden: true }, "More")];
  const head = h("thead", {}, h("tr", {}, COLUMNS.map((name) => h("th", {}, name))));
  const renew = h("button", {}, "Bring it up to date");
  const behind = h("p.behind", { hidden: true, role: "status" }, "The run has gone on, and this list is behind. ", renew);
  element.append(h("div.filters", {}, filters()), total, behind, h("div.scroll", {}, h("table.list", {}, head, rows)), h("p", {}, more));

  /** What is listed. Its query has a fixed `until`, so new episodes do not shift its rows or its offsets. */
  let list;

  /** A search comes back after a second with what it has, and is asked on until there is enough. */
  async function extend(own, isEnough) {
    while (own.next !== null && !isEnough(own.rows)) {
      const page = await ask("episodes", { ...own.query, offset: own.next });
      if (own !== list || !element.isConnected) return;
      Object.assign(own, { rows: [...own.rows, ...page.rows.map(row)], next: page.next, total: page.total });
      await draw();
    }
  }

  async function draw() {
    const { query, next } = list;
    const searched = `${count(list.rows.length)} found in ${count(next ?? list.total)} of `;
    const joined = query.first && query.last ? ` of ${steps(Number(query.first), Number(query.last))}` : "";
    await redraw(rows, list.rows);
    total.textContent = `${query.text || query.flag ? searched : ""}${counted(list.total, "episode")}${joined}`;
    more.hidden = next === null;
  }

  /** The row `at` which the reader was may have moved down since, and needs a screen of rows below it. */
  async function load(at) {
    const { query } = here();
    const own = (list = { query, rows: [], next: 0, total: 0 });
    own.state = await ask("state");
    own.query = { ...query, until: own.state.newest };
    behind.hidden = true;
    const wanted = Number(query.rows) || PAGE;
    const hasPlace = (found) => !at || found.length > 20 * wanted || found.slice(0, -SCREEN).some((each) => each.dataset.key === at);
    await extend(own, (found) => found.length >= wanted && hasPlace(found));
  }

  /** An empty list fills by itself. Any other stays still under its reader, and says that it is behind. */
  async function follow() {
    const own = list;
    if (!own.state) return load();
    const state = await ask("state");
    const hasDiscarded = state.episodes - own.state.episodes !== state.newest - own.state.newest;
    const { rows, next } = await ask("episodes", { ...own.query, after: own.state.newest, until: state.newest });
    if (own !== list || !(hasDiscarded || rows.length || next !== null)) return;
    if (own.rows.length) behind.hidden = false;
    else await load();
  }

  renew.onclick = () => {
    scrollTo(0, 0);
    change({});
  };
  more.onclick = async () => {
    if (more.ariaDisabled === "true") return;
    const wanted = list.rows.length + PAGE;
    more.ariaDisabled = true;
    await attempt(() => extend(list, (found) => found.length >= wanted));
    more.ariaDisabled = false;
    if (element.isConnected) note({ rows: list.rows.length });
  };
  await attempt(() => load(here().query.at));
  return (cause) => (cause === "run" ? follow() : load());
}
