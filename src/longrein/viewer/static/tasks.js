// The grid of tasks by steps.

import { address, ask, change, choice, count, field, h, here, redraw, SPLITS, steps } from "./page.js";

const STATUSES = ["solved", "forgotten", "never solved"];
const PAGE = 100;

function cell(task, split, [passed, played], [first, last]) {
  if (!played) return h("td.cell");
  const title = `${passed} of ${played} passed at ${steps(first, last)}`;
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
      { key: task },
      h("td.name", {}, h("a", { href: address("episodes", { task, split }) }, task)),
      h("td", {}, h(`span.tag.${status.split(" ")[0]}`, {}, status)),
      cells.map((each, n) => cell(task, split, each, columns[n])),
    );
  return h(columns.length > 20 ? "table.grid.dense" : "table.grid", {}, head, rows.map(row));
}

export async function tasks(element) {
  const hasHeldOut = here().query.split || (await ask(here().query.run, "grid", { status: "forgotten" })).columns.length;
  const [usual, body] = [hasHeldOut ? "val" : "train", h("div.scroll")];
  const statuses = { "": "all", ...Object.fromEntries(STATUSES.map((status) => [status, status])) };
  element.append(h("div.filters", {}, choice("Tasks", "split", SPLITS, usual), choice("Status", "status", statuses), field("Name has", "task")), body);
  let asked = 0;

  async function update() {
    const [query, number] = [{ split: usual, ...here().query }, ++asked];
    const [grid, offset] = [await ask(query.run, "grid", query), Number(query.offset ?? 0)];
    const turn = (text, to) => h("button", { onclick: () => change({ offset: to }) }, text);
    const column = grid.columns.some(([first, last]) => first < last) ? "A column joins several steps." : "A column is a step.";
    if (number !== asked) return;
    await redraw(
      body,
      h("p", {}, STATUSES.map((status) => h(`span.tag.${status.split(" ")[0]}`, {}, `${count(grid.counts[status] ?? 0)} ${status}`)),
        h("span.quiet", {}, `${column} Green is the share of episodes that passed, and red is none.`)),
      table(grid, query.split),
      h("p", {}, offset > 0 && turn("Previous", Math.max(0, offset - PAGE)), offset + PAGE < grid.total && turn("Next", offset + PAGE)),
    );
  }
  await update();
  return update;
}
