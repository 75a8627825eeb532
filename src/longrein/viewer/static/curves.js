// The curves of all runs, overlaid. A stacked chart shows the run that is picked.

import { chart, library } from "./chart.js";
import { overlay } from "./overlay.js";
import { ask, choice, h, here, note } from "./page.js";
import { redraw } from "./place.js";
import { counted, RESULTS } from "./words.js";

const COLOURS = ["#2563eb", "#ea580c", "#16a34a", "#9333ea", "#dc2626", "#0891b2", "#ca8a04", "#64748b"];
const DASHES = ["solid", "dot", "dash", "dashdot"];
const GREY = "#64748b";
const ACTIVITIES = ["sampling", "learning", "tools", "grading", "setup", "transfer", "waiting"];
const NOTHING = { metrics: {}, results: {}, changes: [] };

/** A chart has `lines`, which gives a run's metrics with their labels, or `bars`, which gives a run's series. */
const CHARTS = [
  { title: "Reward", wide: true, lines: rewards },
  { title: "Results, with each failure's likely cause", bars: results, format: ".0%" },
  { title: "Where the time goes, in seconds", bars: times },
  { title: "Sampled tokens an episode", lines: () => ({ episode_tokens: "training", val_episode_tokens: "held-out" }) },
  { title: "Model calls an episode", lines: () => ({ episode_calls: "training", val_episode_calls: "held-out" }) },
  { title: "Entropy, in nats a token", lines: () => ({ entropy: "training", val_entropy: "held-out" }) },
  { title: "Gap between sampler and learner", lines: () => ({ gap: "current weights", stale_gap: "older weights" }) },
  { title: "Staleness, in steps", lines: () => ({ staleness: "mean age" }), absent: "No token was trained on with older weights." },
];

const partOf = (metric) => metric.split("/")[1];
const chosen = () => here().query.metric ?? "grad_norm";

function rewards({ metrics }) {
  const parts = Object.keys(metrics).filter((name) => name.startsWith("val_reward/"));
  const whole = { reward: "training", val_reward: "held-out", teacher_reward: "teacher", branched_reward: "branched" };
  return { ...whole, ...Object.fromEntries(parts.map((name) => [name, partOf(name)])) };
}

const bar = (uid, color) => ({ type: "bar", uid, marker: { color } });

function results(run) {
  return Object.entries(RESULTS).flatMap(([result, { label, colour }]) => {
    const curve = run.results[result];
    const read = (point) => `${Number((100 * curve.y[point]).toPrecision(3))}%`;
    return curve ? [{ ...curve, label, read, query: { run: run.key, split: run.split, result }, style: bar(result, colour) }] : [];
  });
}

function times(run) {
  return ACTIVITIES.flatMap((label, place) => {
    const curve = run.metrics[`${label}_seconds`];
    return curve ? [{ ...curve, label, query: { run: run.key, split: "train" }, style: bar(label, COLOURS[place]) }] : [];
  });
}

/** In an overlay, a colour is a run and a dash is a metric. */
function lines(run, labels, isOverlay) {
  return Object.entries(labels).flatMap(([metric, label], place) => {
    const curve = run.metrics[metric];
    if (!curve) return [];
    const isHeldOut = metric.startsWith("val_");
    const isSparse = isHeldOut || curve.x.length === 1;
    const line = isOverlay ? { color: run.colour, dash: DASHES[place % DASHES.length] } : { color: COLOURS[place % COLOURS.length] };
    const style = { uid: `line-${run.key}-${place}`, mode: isSparse ? "lines+markers" : "lines", line: { ...line, width: isSparse ? 2.5 : 1.5 } };
    const query = { run: run.key, split: isHeldOut ? "val" : "train", task: run.parts.includes(partOf(metric)) ? `${partOf(metric)}/*` : "" };
    return [{ ...curve, label, query, style }];
  });
}

function idleSteps({ key, idle, colour }) {
  if (!idle) return [];
  const style = { uid: `idle-${key}`, mode: "markers", yaxis: "y2", marker: { symbol: "x", color: colour } };
  const read = (point) => counted(idle.y[point], "step");
  return [{ ...idle, y: idle.x.map(() => 0.02), label: "nothing to train on", read, query: { run: key, split: "train" }, style }];
}

function seriesOf(kind, runs, picked) {
  if (kind.bars) return kind.bars(picked);
  return runs.flatMap((run) => {
    const own = [...lines(run, kind.lines(run), runs.length > 1), ...(kind.wide ? idleSteps(run) : [])];
    return own.map((series) => ({ ...series, label: `${run.prefix}${series.label}` }));
  });
}

/** What changed when the run was resumed, by step. */
function changesOf({ changes, colour, prefix }) {
  const steps = [...new Set(changes.map(({ step }) => step))];
  return steps.map((step) => ({ step, colour, texts: changes.filter((each) => each.step === step).map(({ what }) => `${prefix}${what}`) }));
}

function listOfChanges(runs) {
  const items = runs.flatMap(changesOf).flatMap(({ step, texts }) => texts.map((text) => h("li", {}, `After step ${step}: ${text}.`)));
  return items.length ? [h("h2", {}, "What changed when a run was resumed"), h("ul", {}, items)] : [];
}

function joining(runs) {
  const widths = runs.flatMap(({ metrics }) => Object.values(metrics)).map(({ first, x }) => Math.max(...x.map((last, n) => last - first[n] + 1)));
  const width = Math.max(...widths);
  return width > 1 ? `The run is long, so steps are joined: a point is the mean of up to ${width} steps.` : "";
}

/** A run that cannot be read has no curves, and leaves the others as they are. */
function unreadable(error) {
  if (error.cause) throw error;
  return { ...NOTHING, status: "unreadable", error: error.message };
}

async function load(run, place, all) {
  const data = await ask("curves", { run: run.key }).catch(unreadable);
  // Each part of a mix counts its void episodes. A user's metric may have a slash in its name too.
  const parts = Object.keys(data.metrics).filter((name) => /^(val_|teacher_)?void\//.test(name)).map(partOf);
  const marks = all.length > 1 ? { colour: COLOURS[place % COLOURS.length], prefix: `${run.name}, ` } : { colour: GREY, prefix: "" };
  return { ...run, ...data, ...marks, parts };
}

export async function curves(element, app) {
  const { run: key } = here().query;
  const pick = (runs) => runs.find((run) => run.key === key);
  const suffix = app.runs().length > 1 ? ` (${pick(app.runs()).name})` : "";
  const metric = choice("Any metric", "metric", {});
  const kinds = [...CHARTS, { title: metric, name: "Any metric", lines: () => ({ [chosen()]: chosen() }) }];
  const charts = kinds.map((kind, number) => chart(`zoom${number}`, kind.bars ? { ...kind, title: kind.title + suffix } : kind));
  const [compared, joined, changes] = [h("section.overlay"), h("p.joined.quiet"), h("section.changes", { key: "changes" })];
  element.append(compared, joined, ...charts.map(({ section }) => section), changes);
  let runs;

  async function reload() {
    [runs] = await Promise.all([Promise.all(app.runs().map(load)), library]);
    const names = [...new Set([...runs.flatMap(({ metrics }) => Object.keys(metrics)), chosen()])].sort();
    if (names.length !== metric.control.length) metric.control.replaceChildren(...names.map((value) => h("option", { value }, value)));
    metric.control.value = chosen();
    joined.textContent = joining(runs);
    await redraw(compared, runs.length > 1 || runs[0].error ? await overlay(runs, pick(runs)) : []);
    await redraw(changes, listOfChanges(runs));
  }

  async function update(cause) {
    if (cause === "filter") note({ [`zoom${CHARTS.length}`]: "" });
    else await reload();
    for (const [number, kind] of kinds.entries()) {
      const marked = (kind.bars ? [pick(runs)] : runs).flatMap(changesOf);
      if (element.isConnected) await charts[number].draw(seriesOf(kind, runs, pick(runs)), marked);
    }
  }
  await update();
  return update;
}
