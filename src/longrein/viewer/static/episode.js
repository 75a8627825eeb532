// One episode as a conversation, and the best and worst of a group side by side.

import { address, ask, h, here } from "./page.js";
import { story } from "./story.js";
import { piece, tokens } from "./tokens.js";
import { KINDS, tree } from "./tree.js";
import { count, counted, decimal, SPLITS, standing } from "./words.js";

const LONG = 1500;
const TESTS = { passed: ".passed", failed: ".failed", error: ".failed" };
const pretty = (value) => (typeof value === "string" ? value : JSON.stringify(value, null, 2));
const fold = (title, open, ...children) => h("details", { open }, h("summary", {}, title), children);

function text(content) {
  if (content.length <= LONG) return h("pre", {}, content);
  return [h("pre", {}, content.slice(0, LONG)), fold(`${count(content.length - LONG)} more characters`, false, h("pre", {}, content.slice(LONG)))];
}

/** In a message with images, a mark stands for each. */
function content(said) {
  if (!said.image_hashes) return text(said.content);
  const image = (hash) => {
    const src = `images/${hash}?${new URLSearchParams({ run: here().query.run })}`;
    return h("a.image", { href: src, target: "_blank" }, h("img", { src, alt: `Image ${hash.slice(0, 8)}`, loading: "lazy" }));
  };
  return said.content.split(/\[image ([0-9a-f]{64})\]/).map((part, place) => (place % 2 ? image(part) : part && text(part)));
}

function toolCall({ function: { name, arguments: given } }) {
  const argument = ([key, value]) => h("div.argument", {}, h("span.quiet", {}, key), h("div", {}, text(pretty(value))));
  return h("div.tool-call", {}, h("strong", {}, name), Object.entries(given).map(argument));
}

/** `call` is given for a reply that the model gave here. */
function message(said, call, key) {
  const versions = call && [...new Set(call.versions)].join(", ");
  const facts = call?.pieces.length > 0 && `${call.versions.length} tokens after a prompt of ${count(call.prompt)}, weights ${versions}`;
  const parsed = h(
    "div.parsed",
    {},
    said.reasoning_content && fold("Reasoning", true, text(said.reasoning_content)),
    said.content && content(said),
    (said.tool_calls ?? []).map(toolCall),
  );
  const sampled = facts && tokens(call.pieces);
  const role = ["system", "user", "assistant", "tool"].includes(said.role) ? said.role : "user";
  const unparsed = said.unparsed_tool_call && h("span.tag.failed", {}, "tool call did not parse");
  const cut = call?.cut && h("span.tag.stopped", {}, "cut at its token limit");
  const replayed = call?.replayed && h("span.tag.replayed", {}, "replayed");
  const title = h("h3", {}, said.role, h("span.quiet", {}, said.name, facts), replayed, unparsed, cut);
  return h(`div.message.${role}${sampled ? ".has-tokens" : ""}`, { key, tabIndex: -1 }, title, sampled, parsed);
}

function refusal({ route, code, cause, body }) {
  const title = h("h3", {}, h("span.tag.failed", {}, "refused request"), h("span.quiet", {}, `${route}, ${code}`));
  return h("div.message.refused", {}, title, text(cause), fold("The request", false, h("pre", {}, body)));
}

function otherCall({ model, kind, messages }) {
  const title = `${kind === "chat" ? "A call to" : "Embeddings from"} ${model}, which is not trained`;
  return h("div.other-call", {}, fold(title, false, messages.map((said) => message(said))));
}

/** Where an episode came from, and the first place at which it was not as its parent. */
function descent({ summary, parent, departure }) {
  const stored = h("a", { href: address("episode", { id: parent.id }) }, `an episode of step ${parent.step}`);
  const source = parent.id ? stored : "the reference solution";
  const start =
    summary.split === "train"
      ? [`It starts from ${counted(parent.calls, "call")} of `, source, parent.missed_fork ? ", and did not reach that fork." : ", which are not trained on."]
      : "It replays an episode of another run.";
  const side = (label, said) => h("div.argument", {}, h("span.quiet", {}, label), h("div", {}, text(said)));
  const departed = departure && fold(`It departed at call ${departure.call + 1}, in ${departure.what}`, false, side("was", departure.was), side("now", departure.now));
  return h("div.descent", {}, h("p", {}, start), departed);
}

function conversation({ summary, branches, turns, calls, refused, other_calls, unanswered, parent }) {
  const fork = parent ? calls.findIndex((call) => !call.replayed) : -1;
  const [parts, begun] = [[], new Set()];
  const after = (answered, requests) => requests.filter((each) => each.after_calls === answered);
  const asides = (answered) => [...after(answered, other_calls).map(otherCall), ...after(answered, refused).map(refusal)];
  turns.forEach((turn, n) => {
    if (turn.branch !== turns[n - 1]?.branch) {
      const { kind, kept } = branches[turn.branch];
      const start = kept ? `keeps ${kept} earlier message${kept > 1 ? "s" : ""}` : "starts afresh";
      const title = begun.has(turn.branch) ? `Back in branch ${turn.branch + 1}` : `${KINDS[kind]}: branch ${turn.branch + 1} ${start}`;
      parts.push(n ? h(`details.branch.${kind}`, { open: true }, h("summary", {}, title)) : h("div"));
      begun.add(turn.branch);
    }
    const last = turn.messages.length - 1;
    const messages = turn.messages.map((said, place) => message(said, place === last ? calls[turn.call] : null, `${summary.id}.${turn.call}.${last - place}`));
    if (turn.call === fork) messages.splice(last, 0, h("p.fork", {}, "The fork. From here on, the replies were sampled for this episode."));
    parts.at(-1).append(...asides(turn.call), ...messages);
  });
  const unseen = unanswered.length > 0 && h("div.unanswered", {}, h("p.quiet", {}, "What came back last. A limit left it without a reply."), unanswered.map((said) => message(said)));
  return [parts, unseen, asides(turns.length)];
}

function patch(diff) {
  const kind = (line) => (/^(diff|@@|\+\+\+|---)/.test(line) ? ".quiet" : { "+": ".added", "-": ".removed" }[line[0]] ?? "");
  const lines = diff.split("\n");
  return lines.length > 5000 ? text(diff) : h("pre", {}, lines.map((line) => h(`span${kind(line)}`, {}, `${line}\n`)));
}

function grading({ grade, detail, stderr, tool_errors }) {
  const tests = Object.entries(grade?.tests ?? {});
  const test = ([name, status]) => h("div", {}, h(`span.tag${TESTS[status] ?? ""}`, {}, status), name);
  return [
    detail && fold("How it ended", true, text(detail)),
    grade?.patch && fold("Patch", true, patch(grade.patch)),
    tests.length > 0 && fold(`Tests (${tests.length})`, tests.length <= 20, tests.map(test)),
    grade?.log && fold(grade.verdict === "grader_error" ? "The grader's error" : "Test output", grade.log.length < LONG || !grade.passed, h("pre", {}, grade.log)),
    grade && !grade.log && !tests.length && h("p.quiet", {}, "The grader gave the reward, and no output."),
    tool_errors.length > 0 && fold(`Tool errors (${tool_errors.length})`, tool_errors.length === 1, tool_errors.map((each) => h("pre", {}, each))),
    stderr && fold("The agent's standard error", false, h("pre", {}, stderr)),
  ];
}

function article(data, members, label) {
  const { summary, tools, grade } = data;
  const facts = [summary.verdict !== "graded" && summary.verdict, counted(summary.calls, "call"), counted(summary.tokens, "token"), `${summary.seconds.toFixed(1)} s`];
  const parts = Object.entries(grade?.parts ?? {}).map(([name, value]) => h("span.tag.part", {}, `${name} ${decimal(value)}`));
  const open = (call) => {
    const reply = element.querySelector(`[data-key="${summary.id}.${call}.0"]`);
    reply?.closest("details")?.setAttribute("open", "");
    reply?.focus({ preventScroll: true });
    reply?.scrollIntoView({ block: "center" });
  };
  const element = h(
    "article",
    {},
    h("p", {}, label && h("strong", {}, `${label} `), h(`span.tag.${standing(summary)}`, {}, `reward ${decimal(summary.reward)}`), parts,
      h("span.quiet", {}, facts.filter(Boolean).join(", "))),
    h("p.story", {}, story(data, members)),
    data.parent && descent(data),
    data.turns.length > 1 && tree(data, open),
    tools.length > 0 && fold(`Tools: ${tools.map((tool) => tool.function.name).join(", ")}`, false, h("pre", {}, pretty(tools))),
    conversation(data),
    h("div.grading", { key: `${summary.id}.grade` }, grading(data)),
  );
  return element;
}

function heading(element, members, shown, link) {
  const { task, split, step, superseded } = shown[0].summary;
  const member = (each) =>
    h(`a.tag.${standing(each)}`, { href: address("episode", { id: each.id }), ariaCurrent: shown.some((data) => data.summary.id === each.id) }, decimal(each.reward));
  const toggle = h("input", { type: "checkbox", name: "tokens", checked: localStorage.tokens !== "no" });
  toggle.onchange = () => (localStorage.tokens = element.classList.toggle("tokens", toggle.checked) ? "yes" : "no");
  toggle.onchange();
  const scale = [0, 1, 2, 3, 4].map((nats) => piece([` ${-nats} `, [-nats]]));
  const discarded = superseded > 0 && h("span.tag.stopped", {}, "discarded by a resume");
  return [
    h("h1", {}, h("a", { href: address("episodes", { task, split }) }, task), h("span.quiet", {}, `${SPLITS[split]}, step ${step}`), discarded),
    h("div.filters", {}, h("span", {}, "Its group: ", members.map(member)), link, h("label", {}, toggle, "Tokens by logprob", h("code", {}, scale))),
  ];
}

/** An episode never changes, but its group may grow, or be discarded by a resume. */
function watching(id, members, showAgain) {
  const gist = (group) => JSON.stringify(group, ["id", "superseded"]);
  return async () => {
    const now = await ask("group", { id });
    if (id === here().query.id && gist(now) !== gist(members)) showAgain();
  };
}

export async function episode(element, { showAgain }) {
  const { id = "" } = here().query;
  const [data, members] = await Promise.all([ask("episode", { id }), ask("group", { id })]);
  const link = members.length > 1 && h("a", { href: address("group", { id }) }, "Best and worst");
  element.dataset.subject = `${data.summary.task}, step ${data.summary.step}, episode ${id}`;
  element.append(...heading(element, members, [data], link), article(data, members));
  return watching(id, members, showAgain);
}

export async function group(element, { showAgain }) {
  const { run, id = "" } = here().query;
  const members = await ask("group", { id });
  const scored = members.filter((member) => member.reward !== null);
  const ends = [0, -1].map((place) => (scored.length ? scored : members).at(place));
  const [best, worst] = await Promise.all(ends.map((member) => ask("episode", { run, id: member?.id ?? id })));
  const same = best.summary.reward === worst.summary.reward && h("span.quiet", {}, "All have the same reward.");
  element.dataset.subject = `${best.summary.task}, step ${best.summary.step}, best and worst`;
  element.append(...heading(element, members, [best, worst], same), h("div.pair", {}, article(best, members, "Best"), article(worst, members, "Worst")));
  return watching(id, members, showAgain);
}
