// What a run has come to, in words and figures.

import { address, ask, count, counted, h, here, redraw, reward } from "./page.js";

function standing({ job, status, step, steps, episodes }) {
  const played = counted(episodes, "episode");
  if (job !== "train") {
    return { running: `This ${job} is running, and has played ${played}.`, finished: `This ${job} has finished, with ${played}.`,
      stopped: `This ${job} was stopped or died after ${played}. The same command resumes it.` }[status];
  }
  const far = `step ${count(step)}${steps ? ` of ${count(steps)}` : ""}`;
  return { running: `This run is training. It has done ${far}, with ${played}.`, finished: `This run has finished, at ${far}, with ${played}.`,
    stopped: `This run was stopped or died after ${far}. Its log may say why, and the same command resumes it.` }[status];
}

function score(scores, title) {
  const { step, interval, episodes, passed, tasks, solved } = scores;
  return h(
    "section.score",
    {},
    h("h2", {}, title),
    h("a.figure", { href: address("episodes", { split: "val", first: step, last: step }) }, reward(scores.reward)),
    interval && h("p.quiet", {}, `95% interval ${interval.map(reward).join(" to ")}`),
    h("p", {}, `${count(passed)} of ${counted(episodes, "episode")} passed. `,
      h("a", { href: address("tasks", { split: "val" }) }, `${count(solved)} of ${counted(tasks, "task")}`), " passed at least once."),
  );
}

function change([first, last]) {
  if (!first) return "No held-out episode has a reward yet.";
  if (!last) return "";
  const way = last.reward > first.reward ? "rose" : last.reward < first.reward ? "fell" : "went";
  const overlap = first.interval && last.interval && first.interval[0] <= last.interval[1] && last.interval[0] <= first.interval[1];
  const doubt = overlap ? " The intervals overlap, so this may be chance." : "";
  return `The held-out reward ${way} from ${reward(first.reward)} to ${reward(last.reward)}.${doubt}`;
}

export async function summary(element) {
  async function update() {
    const run = await ask(here().query.run, "summary");
    const title = ({ step }) => (run.job === "train" ? `Held-out reward at step ${count(step)}` : "Mean reward");
    const notice = ({ text, query }) => h("li", {}, `${text} `, h("a", { href: address("episodes", query) }, "See the episodes"));
    await redraw(
      element,
      h("h1", {}, h(`span.tag.${run.status}`, {}, run.status === "running" && run.job === "train" ? "training" : run.status), run.model),
      h("p", {}, `${standing(run)} ${change(run.held_out)}`),
      h("div.scores", {}, run.held_out.map((scores) => score(scores, title(scores)))),
      h("h2", {}, "What needs a look"),
      run.notices.length ? h("ul", {}, run.notices.map(notice)) : h("p.quiet", {}, "Nothing was found."),
    );
  }
  await update();
  return update;
}
