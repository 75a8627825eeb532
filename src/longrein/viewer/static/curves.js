// The curves of all runs, overlaid. A stacked chart shows the run that is picked.

import { address, ask, choice, h, here, note, OUTCOMES, stepping, steps } from "./page.js";

const COLOURS = ["#2563eb", "#ea580c", "#16a34a", "#9333ea", "#dc2626", "#0891b2", "#ca8a04", "#64748b"];
const DASHES = ["solid", "dot", "dash", "dashdot"];
const RESULTS = [["result:passed", "passed"], ...Object.keys(OUTCOMES).map((name) => [`result:${name}`, name === "void" ? name : `failed: ${name}`])];
const RESULT_COLOURS = ["#16a34a", "#dc2626", "#ea580c", "#ca8a04", "#9333ea", "#db2777", "#0891b2", "#2563eb", "#64748b"];
const ACTIVITIES = ["sampling", "learning", "tools", "grading", "setup", "transfer", "waiting"];

const CHARTS = [
  { title: "Reward", wide: true, lines: { reward: "training", val_reward: "held-out", teacher_reward: "teacher" } },
  { title: "Results, and how the failures ended", stack: Object.fromEntries(RESULTS), colours: RESULT_COLOURS, format: ".0%" },
  { title: "Where the time goes, in seconds", stack: Object.fromEntries(ACTIVITIES.map((name) => [`${name}_seconds`, name])) },
  { title: "Sampled tokens an episode", lines: { episode_tokens: "training", val_episode_tokens: "held-out" } },
  { title: "Model calls an episode", lines: { episode_calls: "training", val_episode_calls: "held-out" } },
  { title: "Entropy, in nats a token", lines: { entropy: "training", val_entropy: "held-out" } },
  { title: "Gap between sampler and learner", lines: { gap: "current weights", stale_gap: "older weights" } },
  { title: "Staleness, in steps", lines: { staleness: "mean age" }, absent: "No token was trained on with older weights." },
];

// Plotly reads some tags in a label.
const plain = (text) => text.replace(/[&<>]/g, (character) => `&#${character.charCodeAt(0)};`);

const library = new Promise((onload, onerror) => document.head.append(h("script", { src: "plotly.js", onload, onerror: () => onerror(new Error("The charts did not load. Reload the page.")) })));

function traces(chart, data, runs, picked) {
  if (chart.stack) {
    const stacked = ([metric, name], place) =>
      data[picked][metric] && { ...data[picked][metric], name, label: name, type: "bar", marker: { color: (chart.colours ?? COLOURS)[place] }, meta: [picked, metric] };
    return Object.entries(chart.stack).map(stacked).filter(Boolean);
  }
  return data.flatMap((metrics, run) => {
    const parts = Object.keys(metrics).filter((name) => chart.wide && name.startsWith("val_reward/"));
    const lines = [...Object.entries(chart.lines), ...parts.map((name) => [name, name.split("/")[1]])];
    return lines.flatMap(([metric, label], place) => {
      if (!metrics[metric]) return [];
      const sparse = metric.startsWith("val_") || metrics[metric].x.length === 1;
      const style = runs.length > 1 ? { color: COLOURS[run % 8], dash: DASHES[place % 4] } : { color: COLOURS[place % 8] };
      const whole = runs.length > 1 ? `${runs[run]}, ${label}` : label;
      const mode = sparse ? "lines+markers" : "lines";
      return [{ ...metrics[metric], name: plain(whole), label: whole, mode, line: { ...style, width: sparse ? 2.5 : 1.5 }, meta: [run, metric] }];
    });
  });
}

function open({ meta: [run, metric], first, x }, point) {
  const split = metric.startsWith("val_") ? "val" : metric.startsWith("result:") ? "" : "train";
  location.hash = address("episodes", { run, split, first: first[point], last: x[point] });
}

/** The arrow keys read a chart's values aloud and in a line under it, and Enter opens their episodes. */
function readable(plot, readout) {
  const points = () => plot.found.flatMap((trace) => trace.x.map((x, point) => ({ x, trace, point }))).sort((a, b) => a.x - b.x);
  const show = (place) => {
    const { x, trace, point } = points()[place];
    const value = Number(trace.y[point].toPrecision(3));
    readout.textContent = `${trace.label}: ${value} at ${steps(trace.first[point], x)}. The arrow keys move, and Enter opens the episodes.`;
    Plotly.Fx.hover(plot, [{ curveNumber: plot.found.indexOf(trace), pointNumber: point }]);
  };
  stepping(plot, () => plot.found?.reduce((sum, trace) => sum + trace.x.length, 0), show, (place) => open(points()[place].trace, points()[place].point));
  plot.onblur = () => (readout.replaceChildren(), plot.layout && Plotly.Fx.unhover(plot));
}

async function draw(plot, chart, found, key) {
  plot.previousSibling.textContent = found.length ? "" : (chart.absent ?? "This run has no such values.");
  plot.found = found;
  const zoom = (here().query[key] ?? "").split(",").map(parseFloat);
  const range = (ends) => ends.length === 2 && ends.every(Number.isFinite) && { range: ends, autorange: false };
  const style = getComputedStyle(document.body);
  const axis = { gridcolor: style.getPropertyValue("--line"), zeroline: false, automargin: true, visible: found.length > 0 };
  const layout = {
    margin: { l: 44, r: 12, t: 8, b: 24 },
    font: { color: style.color, family: style.fontFamily, size: 11 },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    legend: { orientation: "h", y: 1, yanchor: "bottom" },
    showlegend: true,
    xaxis: { ...axis, tickformat: "d", ...(found.every((trace) => trace.x.at(-1) < 8) && { dtick: 1 }), ...range(zoom.slice(0, 2)) },
    yaxis: { ...axis, rangemode: "tozero", tickformat: chart.format, exponentformat: "e", ...range(zoom.slice(2)) },
    barmode: "stack",
    bargap: 0,
    hovermode: "closest",
    uirevision: 1, // keeps hidden lines when new steps come
  };
  await Plotly.react(plot, found, layout, { responsive: true, displayModeBar: false });
  ["plotly_click", "plotly_relayout"].forEach((name) => plot.removeAllListeners(name));
  plot.on("plotly_click", ({ points: [{ curveNumber, pointNumber }] }) => open(found[curveNumber], pointNumber));
  plot.on("plotly_relayout", () => {
    const ends = [plot.layout.xaxis, plot.layout.yaxis].flatMap((axis) => (axis.autorange ? ["", ""] : axis.range.map((end) => Number(end.toPrecision(6)))));
    if (plot.isConnected) note({ [key]: ends.join("") && ends.join() });
  });
}

export async function curves(element, runs) {
  const picked = Number(here().query.run);
  const load = () => Promise.all(runs.map((_, run) => ask(run, "curves")));
  let [data] = await Promise.all([load(), library]);
  const chosen = () => here().query.metric ?? "grad_norm";
  const names = [...new Set([...data.flatMap(Object.keys), chosen()])].filter((name) => !/^(outcome|result):/.test(name));
  const title = choice("Any metric", "metric", Object.fromEntries(names.map((name) => [name, name])), chosen());
  const charts = () => [...CHARTS, { title, lines: { [chosen()]: chosen() } }];
  const [plots, joined] = [[], h("p.joined.quiet")];
  const section = (chart, n) => {
    const [heading, readout] = [h("h2", {}, chart.title, chart.stack && runs.length > 1 && ` (${runs[picked]})`), h("p.readout", { role: "status" })];
    readable((plots[n] = h("div.plot", { role: "application", ariaLabel: n < CHARTS.length ? chart.title : "Any metric" })), readout);
    return h(chart.wide ? "section.wide" : "section", { key: n }, heading, h("p.absent"), plots[n], readout);
  };
  element.append(joined, ...charts().map(section));

  async function update(cause) {
    if (cause === "run") data = await load();
    if (cause === "filter") note({ [`zoom${CHARTS.length}`]: "" }), Plotly.purge(plots.at(-1));
    const width = Math.max(...data.flatMap(Object.values).map(({ first, x }) => Math.max(...x.map((last, n) => last - first[n] + 1))));
    joined.textContent = width > 1 ? `The run is long, so steps are joined: a point is the mean of up to ${width} steps.` : "";
    for (const [n, chart] of charts().entries()) {
      if (element.isConnected) await draw(plots[n], chart, traces(chart, data, runs, picked), `zoom${n}`);
    }
  }
  await update();
  return update;
}
