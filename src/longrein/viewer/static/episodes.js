// The list of episodes, filtered and searched.

import { address, ask, choice, count, field, h, reward, SPLITS, standing } from "./page.js";

const OUTCOMES = ["done", "max_calls", "max_turns", "context_full", "timeout", "out_of_memory", "agent_error", "void"];
const COLUMNS = ["Task", "Split", "Step", "Reward", "Outcome", "Calls", "Tokens", "Seconds", ""];

function row(episode) {
  const { id, task, split, step, outcome, verdict, calls, tokens, seconds } = episode;
  const cells = [
    SPLITS[split],
    step,
    h(`span.tag.${standing(episode)}`, {}, reward(episode.reward)),
    verdict && verdict !== "graded" ? `${outcome}, ${verdict}` : outcome,
    calls,
    count(tokens),
    seconds.toFixed(1),
    h("a", { href: address("group", { id }) }, "best and worst"),
  ];
  const name = h("td.name", { title: task }, h("a", { href: address("episode", { id }) }, task));
  return h("tr", {}, name, cells.map((cell) => h("td", {}, cell)));
}

export async function episodes(element, query) {
  const filters = [
    field("Search", "text", { type: "search", placeholder: "messages, test output, patches", size: 30 }),
    field("Task", "task", { placeholder: "an id, or fix-*", size: 16 }),
    choice("Split", "split", { "": "all", ...SPLITS }),
    field("Steps from", "first", { type: "number", min: 0 }),
    field("to", "last", { type: "number", min: 0 }),
    choice("Result", "passed", { "": "all", true: "passed", false: "failed" }),
    choice("Outcome", "outcome", { "": "all", ...Object.fromEntries(OUTCOMES.map((name) => [name, name])) }),
    choice("Order", "order", { newest: "newest", best: "best", worst: "worst" }, "newest"),
  ];
  const [note, rows, more] = [h("p.quiet"), h("tbody"), h("button", { hidden: true }, "More")];
  const head = h("thead", {}, h("tr", {}, COLUMNS.map((name) => h("th", {}, name))));
  element.append(h("div.filters", {}, filters), note, h("div.scroll", {}, h("table.list", {}, head, rows)), h("p", {}, more));

  /** A search comes back after a second with what it has, and is asked on until there is something to show. */
  async function load(offset) {
    const page = await ask(query.run, "episodes", { ...query, offset });
    if (!offset) rows.replaceChildren();
    rows.append(...page.rows.map(row));
    const searched = `${count(rows.children.length)} found in ${count(page.next ?? page.total)} of `;
    note.textContent = `${query.text ? searched : ""}${count(page.total)} episodes`;
    more.hidden = page.next === null;
    more.onclick = () => ((more.hidden = true), load(page.next));
    if (!page.rows.length && page.next !== null && element.isConnected) await load(page.next);
  }
  await load(0);
  return () => !query.text && rows.children.length <= 100 && load(0);
}
