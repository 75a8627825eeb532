// What the views share. Elements are made only by `h`, whose strings become text nodes, so no text is ever markup.

export function h(name, properties, ...children) {
  const [tag, ...classes] = name.split(".");
  const { key, ...rest } = properties ?? {};
  const element = Object.assign(document.createElement(tag), rest);
  if (key !== undefined) element.dataset.key = key; // The reader's place is kept by these.
  element.classList.add(...classes);
  element.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

export async function get(path) {
  const answer = await fetch(path).catch(() => {
    throw new Error("The viewer's server does not answer. Is `longrein view` still running?");
  });
  if (!answer.ok) throw new Error(`This cannot be shown: ${await answer.text()}`);
  return answer.json();
}

export const ask = (run, view, query = {}) => get(`api/${run}/${view}?${new URLSearchParams(query)}`);

/** The view, its query and the reader's place are in the address, so that every page can be linked to and gone back to. */
export function here() {
  const [view, query] = location.hash.slice(1).split("?");
  return { view: view || "summary", query: { run: "0", ...Object.fromEntries(new URLSearchParams(query)) } };
}

export function address(view, query = {}) {
  const given = Object.entries({ run: here().query.run, ...query }).filter(([, value]) => value !== "");
  return `#${view}?${new URLSearchParams(given)}`;
}

/** Writes to the address, and leaves the page and the history as they are. */
export function note(values) {
  history.replaceState(null, "", address(here().view, { ...here().query, ...values }));
  dispatchEvent(new Event("noted"));
}

/** Changes a filter. The view brings its results up to date, and its controls stay, with the focus. */
export function change(values) {
  note({ offset: "", rows: "", at: "", top: "", ...values });
  dispatchEvent(new Event("filtered"));
}

export function choice(label, key, options, initial = "") {
  const onchange = (event) => change({ [key]: event.target.value });
  const select = h("select", { name: key, onchange }, Object.entries(options).map(([value, text]) => h("option", { value }, text)));
  select.value = here().query[key] ?? initial;
  return h("label", {}, label, select);
}

/** It takes effect after a pause in typing, and at once on Enter or on leaving it. */
export function field(label, key, properties) {
  let timer;
  const input = h("input", { name: key, value: here().query[key] ?? "", ...properties });
  input.onchange = () => {
    clearTimeout(timer);
    if (input.isConnected && input.value !== (here().query[key] ?? "")) change({ [key]: input.value });
  };
  input.oninput = () => (clearTimeout(timer), (timer = setTimeout(input.onchange, 300)));
  return h("label", {}, label, input);
}

let released = Promise.resolve();
addEventListener("pointerdown", () => {
  released = new Promise((done) => ["pointerup", "pointercancel"].forEach((name) => addEventListener(name, () => setTimeout(done), { once: true })));
});

/** Replaces an element's children, but not in the middle of a click. A link that had the focus gets it again. */
export async function redraw(element, ...children) {
  await released;
  const focused = element.contains(document.activeElement) && document.activeElement;
  const same = (other) => other.href === focused.href && other.textContent === focused.textContent;
  element.replaceChildren(...children.flat().filter(Boolean));
  if (focused) [...element.querySelectorAll("a, button")].find(same)?.focus({ preventScroll: true });
}

/** The arrow keys, Home, End, Page Up and Page Down move through an element's `size()` items. */
export function stepping(element, size, show, open) {
  let place = 0;
  const go = (to) => size() && show((place = Math.max(0, Math.min(size() - 1, to))));
  element.tabIndex = 0;
  element.onfocus = () => go(place);
  element.onkeydown = (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1, PageUp: -20, PageDown: 20, Home: -Infinity, End: Infinity }[event.key];
    if (event.key === "Enter" && size()) open?.(Math.min(place, size() - 1));
    if (step && !event.altKey) event.preventDefault(), go(place + step);
  };
  return go;
}

export const SPLITS = { train: "training", val: "held-out" };
export const OUTCOMES = {
  done: "The agent ended by itself.",
  max_calls: "The agent used all the model calls that agent.max_calls allows, and its work was graded as it stood.",
  max_turns: "The conversation reached its limit of turns.",
  context_full: "The model's context was full.",
  agent_error: "The agent failed.",
  timeout: "The agent ran out of time.",
  out_of_memory: "The agent ran out of memory.",
  void: "It could not be graded, through no fault of the policy's.",
};
export const count = (number) => number.toLocaleString("en");
export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const steps = (first, last) => (first < last ? `steps ${first} to ${last}` : `step ${last}`);
export const reward = (value) => (value === null ? "none" : value.toFixed(2));
export const standing = (episode) => (episode.reward === null ? "void" : episode.passed ? "passed" : "failed");
