// What the views share. Elements are made only by `h`, whose strings become text nodes, so no text is ever markup.

export function h(name, properties, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = Object.assign(document.createElement(tag), properties);
  element.classList.add(...classes);
  element.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

export async function ask(run, view, query = {}) {
  const answer = await fetch(`api/${run}/${view}?${new URLSearchParams(query)}`);
  if (!answer.ok) throw new Error(await answer.text());
  return answer.json();
}

/** The view and its query are in the address, so that every page can be linked to and gone back to. */
export function here() {
  const [view, query] = location.hash.slice(1).split("?");
  return { view: view || "curves", query: { run: "0", ...Object.fromEntries(new URLSearchParams(query)) } };
}

export function address(view, query = {}) {
  const given = Object.entries({ run: here().query.run, ...query }).filter(([, value]) => value !== "");
  return `#${view}?${new URLSearchParams(given)}`;
}

export function change(values) {
  location.hash = address(here().view, { ...here().query, offset: "", ...values });
}

export function choice(label, key, options, initial = "") {
  const onchange = (event) => change({ [key]: event.target.value });
  const select = h("select", { name: key, onchange }, Object.entries(options).map(([value, text]) => h("option", { value }, text)));
  select.value = here().query[key] ?? initial;
  return h("label", {}, label, select);
}

export function field(label, key, properties) {
  const onchange = (event) => change({ [key]: event.target.value });
  return h("label", {}, label, h("input", { name: key, value: here().query[key] ?? "", onchange, ...properties }));
}

export const SPLITS = { train: "training", val: "held-out" };
export const count = (number) => number.toLocaleString("en");
export const reward = (value) => (value === null ? "none" : value.toFixed(2));
export const standing = (episode) => (episode.reward === null ? "void" : episode.passed ? "passed" : "failed");
