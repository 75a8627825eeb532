// The grid of tasks by steps.

import { address, ask, change, choice, count, field, h, SPLITS } from "./page.js";

const STATUSES = ["solved", "forgotten", "never solved"];
const PAGE = 100;

function cell(task, split, [passed, played], [first, last]) {
  if (!played) return h("td.cell");
  const title = `${passed} of ${played} passed at step ${first}${last > first ? ` to ${last}` : ""}`;
  const link = h("a", { href: address("episodes", { task, split, first, last }), title, ariaLabel: title });
  link.style.background = passed ? `color-mix(in srgb, var(--good) ${25 + (75 * passed) / played}%, transparent)` : "var(--bad-tint)";
  return h("td.cell", {}, link);
}

function table({ columns, rows }, split) {
  const every = Math.ceil(columns.length / 20);
  const head = h("tr", {}, h("th", {}, "Task"), h("th"), columns.map(([first], n) => h("th.step", {}, h("span", {}, n % every ? "" : first))));
  const row = ({ task, status, cells }) =>
    h(
      "tr",
      {},
      h("td.name", { title: task }, h("a", { href: address("episodes", { task, split }) }, task)),
      h("td", {}, h(`span.tag.${status.split(" ")[0]}`, {}, status)),
      cells.map((each, n) => cell(task, split, each, columns[n])),
    );
  return h(columns.length > 20 ? "table.grid.dense" : "table.grid", {}, head, rows.map(row));
}

export async function tasks(element, query) {
  let split = query.split ?? "val";
  const load = () => ask(query.run, "grid", { ...query, split });
  let data = await load();
  if (!query.split && !data.columns.length) [split, data] = ["train", await ask(query.run, "grid", { ...query, split: "train" })];
  const statuses = { "": "all", ...Object.fromEntries(STATUSES.map((status) => [status, status])) };
  const [body, offset] = [h("div.scroll"), Number(query.offset ?? 0)];
  element.append(h("div.filters", {}, choice("Tasks", "split", SPLITS, split), choice("Status", "status", statuses), field("Name has", "task")), body);

  function draw(grid) {
    const turn = (text, to) => h("button", { onclick: () => change({ offset: to }) }, text);
    body.replaceChildren(
      h("p", {}, STATUSES.map((status) => h(`span.tag.${status.split(" ")[0]}`, {}, `${count(grid.counts[status] ?? 0)} ${status}`)),
        h("span.quiet", {}, "A column is a step. Green is the share of episodes that passed, and red is none.")),
      table(grid, split),
      h("p", {}, offset > 0 && turn("Previous", Math.max(0, offset - PAGE)), offset + PAGE < grid.total && turn("Next", offset + PAGE)),
    );
  }
  draw(data);
  return async () => draw(await load());
}
