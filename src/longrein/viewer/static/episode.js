// One episode as a conversation, and the best and worst of a group side by side.

import { address, ask, count, h, reward, SPLITS, standing } from "./page.js";

const LONG = 1500;
const KINDS = { subagent: "A subagent or side call", compaction: "History compacted or replaced", edit: "History rewritten" };
const pretty = (value) => (typeof value === "string" ? value : JSON.stringify(value, null, 2));
const fold = (title, open, ...children) => h("details", { open }, h("summary", {}, title), children);

function text(content) {
  if (content.length <= LONG) return h("pre", {}, content);
  return [h("pre", {}, content.slice(0, LONG)), fold(`${count(content.length - LONG)} more characters`, false, h("pre", {}, content.slice(LONG)))];
}

function token([piece, logprob]) {
  const element = h("span.token", { title: `logprob ${logprob.toFixed(3)}, probability ${Math.exp(logprob).toPrecision(2)}` }, piece);
  element.style.background = `rgb(234 88 12 / ${Math.min(0.75, -logprob / 6)})`;
  return element;
}

function toolCall({ function: { name, arguments: given } }) {
  const argument = ([key, value]) => h("div.argument", {}, h("span.quiet", {}, key), h("div", {}, text(pretty(value))));
  return h("div.tool-call", {}, h("strong", {}, name), Object.entries(given).map(argument));
}

/** `call` is given for a reply that the model gave here. Its tokens are made only once they come into sight. */
function message(said, call) {
  const versions = call && [...new Set(call.versions)].join(", ");
  const facts = call?.tokens.length > 0 && `${call.versions.length} tokens after a prompt of ${count(call.prompt)}, weights ${versions}`;
  const parsed = h(
    "div.parsed",
    {},
    said.reasoning_content && fold("Reasoning", true, text(said.reasoning_content)),
    said.content && text(said.content),
    (said.tool_calls ?? []).map(toolCall),
  );
  const sampled = facts && h("pre.sampled");
  if (sampled) {
    const sight = new IntersectionObserver((seen) => {
      if (!seen.some((entry) => entry.isIntersecting)) return;
      sight.disconnect();
      for (const each of call.tokens) sampled.append(token(each));
    }, { rootMargin: "1000px" });
    sight.observe(sampled);
  }
  const role = ["system", "user", "assistant", "tool"].includes(said.role) ? said.role : "user";
  const unparsed = said.unparsed_tool_call && h("span.tag.failed", {}, "tool call did not parse");
  const title = h("h3", {}, said.role, h("span.quiet", {}, said.name, facts), unparsed);
  return h(`div.message.${role}${sampled ? ".has-tokens" : ""}`, {}, title, sampled, parsed);
}

function conversation({ branches, turns, calls }) {
  const [parts, begun] = [[], new Set()];
  turns.forEach((turn, n) => {
    if (turn.branch !== turns[n - 1]?.branch) {
      const { kind, kept } = branches[turn.branch];
      const start = kept ? `keeps ${kept} earlier message${kept > 1 ? "s" : ""}` : "starts afresh";
      const title = begun.has(turn.branch) ? `Back in branch ${turn.branch + 1}` : `${KINDS[kind]}: branch ${turn.branch + 1} ${start}`;
      parts.push(n ? h(`details.branch.${kind}`, { open: true }, h("summary", {}, title)) : h("div"));
      begun.add(turn.branch);
    }
    const last = turn.messages.length - 1;
    parts.at(-1).append(...turn.messages.map((said, place) => message(said, place === last ? calls[turn.call] : null)));
  });
  return parts;
}

function patch(diff) {
  const kind = (line) => (/^(diff|@@|\+\+\+|---)/.test(line) ? ".quiet" : { "+": ".added", "-": ".removed" }[line[0]] ?? "");
  const lines = diff.split("\n");
  return lines.length > 5000 ? text(diff) : h("pre", {}, lines.map((line) => h(`span${kind(line)}`, {}, `${line}\n`)));
}

function grading({ grade, detail, stderr }) {
  const tests = Object.entries(grade?.tests ?? {});
  const test = ([name, status]) => h("div", {}, h(`span.tag.${["failed", "error"].includes(status) ? "failed" : "passed"}`, {}, status), name);
  return [
    detail && fold("How it ended", true, text(detail)),
    grade?.patch && fold("Patch", true, patch(grade.patch)),
    tests.length > 0 && fold(`Tests (${tests.length})`, tests.length <= 20, tests.map(test)),
    grade?.log && fold("Test output", grade.log.length < LONG, h("pre", {}, grade.log)),
    stderr && fold("The agent's standard error", false, h("pre", {}, stderr)),
  ];
}

function article(data, label) {
  const { summary, tools } = data;
  const facts = [summary.outcome, summary.verdict, `${summary.calls} call${summary.calls === 1 ? "" : "s"}`, `${count(summary.tokens)} tokens`];
  facts.push(`${summary.seconds.toFixed(1)} s`, summary.trained && "trained on");
  return h(
    "article",
    {},
    h("p", {}, label && h("strong", {}, `${label} `), h(`span.tag.${standing(summary)}`, {}, `reward ${reward(summary.reward)}`),
      h("span.quiet", {}, facts.filter(Boolean).join(", "))),
    tools.length > 0 && fold(`Tools: ${tools.map((tool) => tool.function.name).join(", ")}`, false, h("pre", {}, pretty(tools))),
    conversation(data),
    h("div.grading", {}, grading(data)),
  );
}

function heading(element, members, shown, link) {
  const { task, split, step } = shown[0].summary;
  const member = (each) =>
    h(`a.tag.${standing(each)}`, { href: address("episode", { id: each.id }), ariaCurrent: shown.some((data) => data.summary.id === each.id) }, reward(each.reward));
  const toggle = h("input", { type: "checkbox", name: "tokens", checked: localStorage.tokens !== "no" });
  toggle.onchange = () => (localStorage.tokens = element.classList.toggle("tokens", toggle.checked) ? "yes" : "no");
  toggle.onchange();
  const scale = [0, 1, 2, 3, 4].map((nats) => token([` ${-nats} `, -nats]));
  return [
    h("h1", {}, h("a", { href: address("episodes", { task, split }) }, task), h("span.quiet", {}, `${SPLITS[split]}, step ${step}`)),
    h("div.filters", {}, h("span", {}, "Its group: ", members.map(member)), link, h("label", {}, toggle, "Tokens by logprob", h("code", {}, scale))),
  ];
}

export async function episode(element, { run, id }) {
  const [data, members] = await Promise.all([ask(run, "episode", { id }), ask(run, "group", { id })]);
  const link = members.length > 1 && h("a", { href: address("group", { id }) }, "Best and worst");
  element.append(...heading(element, members, [data], link), article(data));
}

export async function group(element, { run, id }) {
  const members = await ask(run, "group", { id });
  const scored = members.filter((member) => member.reward !== null);
  const ends = [0, -1].map((place) => (scored.length ? scored : members).at(place));
  const [best, worst] = await Promise.all(ends.map((member) => ask(run, "episode", { id: member?.id ?? id })));
  const same = best.summary.reward === worst.summary.reward && h("span.quiet", {}, "All have the same reward.");
  element.append(...heading(element, members, [best, worst], same), h("div.pair", {}, article(best, "Best"), article(worst, "Worst")));
}
