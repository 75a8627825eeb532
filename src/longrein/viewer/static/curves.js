// The curves of all runs, overlaid. A stacked chart shows the run that is picked.

import { address, ask, choice, h } from "./page.js";

const COLOURS = ["#2563eb", "#ea580c", "#16a34a", "#9333ea", "#dc2626", "#0891b2", "#ca8a04", "#64748b"];
const DASHES = ["solid", "dot", "dash", "dashdot"];
const OUTCOMES = ["done", "max_calls", "max_turns", "context_full", "agent_error", "timeout", "out_of_memory", "void"];
const ACTIVITIES = ["sampling", "learning", "tools", "grading", "setup", "transfer", "waiting"];

const CHARTS = [
  { title: "Reward", wide: true, lines: { reward: "training", val_reward: "held-out", teacher_reward: "teacher" } },
  { title: "Outcomes", stack: Object.fromEntries(OUTCOMES.map((name) => [`outcome:${name}`, name])), format: ".0%" },
  { title: "Where the time goes, in seconds", stack: Object.fromEntries(ACTIVITIES.map((name) => [`${name}_seconds`, name])) },
  { title: "Sampled tokens an episode", lines: { episode_tokens: "training", val_episode_tokens: "held-out" } },
  { title: "Model calls an episode", lines: { episode_calls: "training", val_episode_calls: "held-out" } },
  { title: "Entropy, in nats a token", lines: { entropy: "training", val_entropy: "held-out" } },
  { title: "Gap between sampler and learner", lines: { gap: "current weights", stale_gap: "older weights" } },
  { title: "Staleness, in steps", lines: { staleness: "mean age" }, absent: "No token was trained on with older weights." },
];

// Plotly reads some tags in a label.
const plain = (text) => text.replace(/[&<>]/g, (character) => `&#${character.charCodeAt(0)};`);

const library = new Promise((onload, onerror) => document.head.append(h("script", { src: "plotly.js", onload, onerror })));

function traces(chart, data, runs, picked) {
  if (chart.stack) {
    const stacked = ([metric, name], place) =>
      data[picked][metric] && { ...data[picked][metric], name, type: "bar", marker: { color: COLOURS[place] } };
    return Object.entries(chart.stack).map(stacked).filter(Boolean);
  }
  return data.flatMap((metrics, run) => {
    const parts = Object.keys(metrics).filter((name) => chart.wide && name.startsWith("val_reward/"));
    const lines = [...Object.entries(chart.lines), ...parts.map((name) => [name, name.split("/")[1]])];
    return lines.flatMap(([metric, label], place) => {
      if (!metrics[metric]) return [];
      const sparse = metric.startsWith("val_") || metrics[metric].x.length === 1;
      const style = runs.length > 1 ? { color: COLOURS[run % 8], dash: DASHES[place % 4] } : { color: COLOURS[place % 8] };
      const name = plain(runs.length > 1 ? `${runs[run]}, ${label}` : label);
      const mode = sparse ? "lines+markers" : "lines";
      return [{ ...metrics[metric], name, mode, line: { ...style, width: sparse ? 2.5 : 1.5 }, meta: [run, metric] }];
    });
  });
}

async function draw(plot, chart, found) {
  plot.previousSibling.textContent = found.length ? "" : (chart.absent ?? "Nothing is recorded yet.");
  const style = getComputedStyle(document.body);
  const axis = { gridcolor: style.getPropertyValue("--line"), zeroline: false, automargin: true, visible: found.length > 0 };
  const layout = {
    margin: { l: 44, r: 12, t: 8, b: 24 },
    font: { color: style.color, family: style.fontFamily, size: 11 },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    legend: { orientation: "h", y: 1, yanchor: "bottom" },
    showlegend: true,
    xaxis: { ...axis, tickformat: "d", ...(found.every((trace) => trace.x.at(-1) < 8) && { dtick: 1 }) },
    yaxis: { ...axis, rangemode: "tozero", tickformat: chart.format, exponentformat: "e" },
    barmode: "stack",
    bargap: 0,
    hovermode: "closest",
    uirevision: 1, // keeps the zoom when new steps come
  };
  await Plotly.react(plot, found, layout, { responsive: true, displayModeBar: false });
  plot.removeAllListeners("plotly_click");
  plot.on("plotly_click", ({ points: [{ x, data }] }) => {
    const [run, metric] = data.meta ?? [];
    if (metric) location.hash = address("episodes", { run, split: metric.startsWith("val_") ? "val" : "train", first: x, last: x });
  });
}

export async function curves(element, query, runs) {
  const load = () => Promise.all(runs.map((_, run) => ask(run, "curves")));
  const [first] = await Promise.all([load(), library]);
  const names = [...new Set(first.flatMap(Object.keys))].filter((name) => !name.startsWith("outcome:"));
  const metric = query.metric ?? "grad_norm";
  const title = choice("Any metric", "metric", Object.fromEntries([...names, metric].map((name) => [name, name])), metric);
  const charts = [...CHARTS, { title, lines: { [metric]: metric } }];
  const plots = charts.map(() => h("div.plot"));
  const heading = (chart) => h("h2", {}, chart.title, chart.stack && runs.length > 1 && ` (${runs[query.run]})`);
  element.append(...charts.map((chart, n) => h(chart.wide ? "section.wide" : "section", {}, heading(chart), h("p.absent"), plots[n])));

  async function update(data) {
    for (const [n, chart] of charts.entries()) {
      if (element.isConnected) await draw(plots[n], chart, traces(chart, data, runs, query.run));
    }
  }
  await update(first);
  return async () => update(await load());
}
