// The page that the explorer opens on.

import { byId, html, refill } from "../elements.js";
import { hasSourceLines, uncounted, unknownTrips } from "../model/findings.js";
import { data } from "../model/module.js";
import { queryFor } from "../model/search.js";
import { searchLink } from "../navigation/current.js";
import { howToGetSourceLines } from "../panels/facts.js";
import { PARTITIONED_ALREADY } from "../panels/key.js";
import { counted, MEASURE_NAMES, MEASURES, percent, spellBytes, spellFigure } from "../spelling.js";
import { rankings, sums } from "./costs.js";
import { collectiveList, shardingList } from "./devices.js";
import { differences } from "./differences.js";
import { memoryPlot } from "./memory.js";

/** @type {(title: string, figure: string, about: Content) => HTMLElement} */
const card = (title, figure, about) =>
  html(
    "div",
    { class: "card" },
    html("h3", {}, title),
    html("b", {}, figure),
    html("p", {}, about),
  );

/** @type {(before: number, after: number, spell: (count: number) => string) => string} */
const compared = (before, after, spell) => {
  if (before === after) return "as before";
  const change = `${after > before ? "+" : "−"}${percent(Math.abs(after - before), before)}`;
  return `was ${spell(before)}${before ? ` (${change.replace(/.</, "<")})` : ""}`;
};

function totals() {
  const { costs, memory, shardings, changes: former } = data;
  const spread = shardings?.isPartitioned
    ? "on each device"
    : shardings?.isYetToBeCut && "before partitioning";
  const cards = MEASURE_NAMES.map((measure) => {
    if (!costs) return null;
    const { title, spell } = MEASURES[measure];
    const change = former?.total && compared(former.total[measure], costs.total[measure], spell);
    return card(title, spellFigure(costs.total, measure), change ?? spread);
  });
  const peak = former?.peakMemory ?? null;
  const aboutPeak =
    memory &&
    (peak === null
      ? `${spellBytes(memory.arguments)} of arguments`
      : compared(peak, memory.peak, spellBytes));
  return html(
    "div",
    { class: "cards" },
    cards,
    memory && card("Peak memory", spellBytes(memory.peak), aboutPeak),
  );
}

/** What the reader must know to take the figures rightly. */
function notes() {
  const { memory, shardings, gaps } = data;
  const all = [
    ...gaps.map(([subject, reason]) => `The ${subject} cannot be told: ${reason}`),
    shardings?.isPartitioned &&
      `${PARTITIONED_ALREADY} Its shapes are those on one of ${shardings.devices} devices.`,
    shardings?.isYetToBeCut && [
      `This dump is not partitioned yet: outside any shard_map, its figures are those of whole arrays, for ${shardings.devices} devices to share. `,
      html("code", {}, "--stage=cost"),
      " gives one device's. ",
      html("code", {}, "--passes=sharding-propagation"),
      " shows every instruction's sharding, and ",
      html("code", {}, "spmd-partitioning"),
      " after it the collectives.",
    ],
    memory?.isCompiled === false &&
      "This dump is not scheduled yet. Fusion and scheduling will change its bytes and memory.",
    unknownTrips.size > 0 && [
      searchLink(queryFor("is", "unknown-trips"), counted(unknownTrips.size, "loop")),
      " of unknown trips: each counts as one trip, and + marks the figures that may be larger.",
    ],
    uncounted.size > 0 && [
      searchLink(queryFor("is", "uncounted"), counted(uncounted.size, "instruction")),
      " of unknown FLOPs: those count as none.",
    ],
    !hasSourceLines && howToGetSourceLines(),
  ];
  return html(
    "ul",
    { class: "notes" },
    all.map((note) => note && html("li", {}, note)),
  );
}

/**
 * Fills the overview, and gives the function that marks a step in its plot.
 * @param {(step: number) => void} chooseStep
 */
export function makeOverview(chooseStep) {
  const { costs, memory, changes: comparison } = data;
  const plot = memory && memoryPlot(memory, chooseStep);
  refill(
    byId("overview"),
    totals(),
    notes(),
    comparison && differences(comparison),
    plot?.element,
    costs && [rankings(costs.total), sums(costs)],
    html("div", { class: "columns broad" }, shardingList(), collectiveList()),
  );
  return plot?.mark ?? (() => {});
}
