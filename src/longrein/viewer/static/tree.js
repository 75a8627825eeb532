// An episode's calls as a tree: a row for each branch, and a column for each call.

import { h } from "./page.js";

export const KINDS = { main: "Main", subagent: "A subagent or side call", compaction: "History compacted or replaced", edit: "History rewritten" };
const [WIDTH, HEIGHT] = [34, 32];

function svg(name, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", name);
  Object.entries(attributes).forEach(([key, value]) => element.setAttribute(key, value));
  element.append(...children);
  return element;
}

/** A solid line continues a history. A dashed one starts another, from the call that came before it. */
export function tree({ branches, turns, calls }, open) {
  const centre = (turn) => [(turn.call + 0.5) * WIDTH, (turn.branch + 0.5) * HEIGHT];
  const latest = new Map();
  const lines = turns.flatMap((turn, n) => {
    const [continued, to] = [latest.get(turn.branch), centre(turn)];
    latest.set(turn.branch, turn);
    return n ? [svg("path", { d: `M${centre(continued ?? turns[n - 1])} V${to[1]} H${to[0]}`, class: continued ? "" : "fork" })] : [];
  });
  const node = (turn) => {
    const marked = calls[turn.call].cut || turn.messages.at(-1)?.unparsed_tool_call;
    const button = h(marked ? "button.marked" : "button", { ariaLabel: `Call ${turn.call + 1}, branch ${turn.branch + 1}`, onclick: () => open(turn.call) }, turn.call + 1);
    [button.style.left, button.style.top] = centre(turn).map((place) => `${place}px`);
    return button;
  };
  const drawing = svg("svg", { width: turns.length * WIDTH, height: branches.length * HEIGHT, "aria-hidden": true }, ...lines);
  const labels = branches.map(({ kind }, n) => h("div.quiet", {}, `${n + 1}. ${KINDS[kind]}`));
  return h("div.scroll", {}, h("div.tree", { role: "group", ariaLabel: "The tree of calls" }, h("div.labels", {}, labels), h("div.nodes", {}, drawing, turns.map(node))));
}
