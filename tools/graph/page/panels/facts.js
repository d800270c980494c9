// What the analyses say of one instruction, as sections of its details.

import { html } from "../elements.js";
import {
  changes,
  collectives,
  colorings,
  costOf,
  hasSourceLines,
  ownCosts,
  removed,
  resharded,
  tileShapes,
  tilesByLabel,
  uncounted,
  unknownTrips,
} from "../model/findings.js";
import { data } from "../model/module.js";
import { queryFor } from "../model/search.js";
import { searchLink } from "../navigation/current.js";
import {
  counted,
  describeGroups,
  describeTiles,
  grouped,
  MEASURE_NAMES,
  MEASURES,
  percent,
  spellBytes,
  spellFigure,
} from "../spelling.js";
import { faint, titled } from "./rows.js";
import { drawTiles } from "./tiles.js";

// Metadata is one word, whatever its strings hold.
const WORD_BORDERS = /((?<= )metadata=\{(?:[^"}]|"(?:[^"\\]|\\.)*")*\}|, |\/\*index=\d+\*\/|[ ()])/;
// The matcher passes metadata and names over, so a difference in them is not the change.
const NOT_COMPARED = /^(metadata=|(\w+=)?\{?%)/;
const TILES_IN_DETAILS = { width: 176, height: 104 };

/** @param {Content[]} content */
const code = (...content) => html("p", { class: "code" }, content);

/** @param {([string, Content] | false | "")[]} pairs */
const definitions = (pairs) =>
  html(
    "dl",
    {},
    pairs.map((pair) => pair && [html("dt", {}, pair[0]), html("dd", {}, pair[1])]),
  );

export const howToGetSourceLines = () => [
  "This dump has no source lines. In JAX, ",
  html("code", {}, 'jax.jit(f).lower(x).as_text("hlo", debug_info=True)'),
  " and ",
  html("code", {}, "jax.jit(f).lower(x).compile().as_text()"),
  " keep them, and the model's scopes.",
];

/** @param {Instruction} each */
export function costFacts(each) {
  const [spent, total] = [costOf(each), data.costs?.total];
  if (!total || !(spent || uncounted.has(each))) return null;
  const isInclusive = spent !== ownCosts.get(each) && each.calls.some((call) => !call.operator);
  /** @type {(measure: Measure) => [string, Content] | false} */
  const figure = (measure) =>
    spent !== undefined &&
    spent[measure] > 0 && [
      MEASURES[measure].title,
      `${spellFigure(spent, measure)} (${percent(spent[measure], total[measure])})`,
    ];
  return titled(
    "Cost",
    definitions(MEASURE_NAMES.map(figure)),
    spent && spent.runs > 1 && faint(`In all its ${grouped(spent.runs)} runs.`),
    isInclusive && faint("With all that it calls."),
    unknownTrips.has(each) && faint("Its trips are unknown, and count as one."),
    uncounted.has(each) && faint("Its FLOPs are unknown, and count as none."),
  );
}

/** @param {Instruction} each */
export function collectiveFacts(each) {
  const collective = collectives.get(each);
  if (!collective) return null;
  const { members, bytes, trips, isLowerBound, reason } = collective;
  const often = `, ${counted(trips, "time")}${isLowerBound ? " or more" : ""}`;
  return titled(
    "Collective",
    definitions([
      ["Groups", [describeGroups(collective), code(members)]],
      [
        "Received",
        `${spellBytes(bytes)} by each device${trips === 1 && !isLowerBound ? "" : often}`,
      ],
      ["Reason", reason || faint("Not recorded: only the pass spmd-partitioning gives one.")],
    ]),
  );
}

/** @param {Instruction} each */
export function shardingFacts(each) {
  if (!each.sharding) return null;
  const colors = colorings.sharding.classOf(each);
  const tiles = tilesByLabel.get(colors.label);
  const positions = resharded.get(each);
  const shape = tileShapes.get(each);
  return titled(
    "Sharding",
    code(searchLink(queryFor("sharding", colors.label), each.sharding)),
    tiles?.kind === "tiled" && drawTiles(tiles, colors, TILES_IN_DETAILS),
    tiles && faint(describeTiles(tiles), shape && `; a tile is ${shape}`),
    positions &&
      html("p", { class: "alert" }, `Sharded otherwise than operand ${positions.join(", ")}.`),
    positions && faint("Dimensions are compared as the op relates them, not by their positions."),
  );
}

/** @param {Instruction} each */
export function sourceFacts(each) {
  const frames = each.stack.map((frame, depth) => {
    const [place, name] = frame.split("\t");
    const line = [searchLink(queryFor("source", place), place), name && ` in ${name}`];
    const isUsers = place.endsWith(each.origin);
    return html("p", { class: isUsers ? "own" : "faint" }, depth > 0 && "from ", line);
  });
  return [
    frames.length > 0 && titled("Source", frames),
    each.opName && titled("Op name", code(each.opName)),
    !hasSourceLines && titled("No source", faint(howToGetSourceLines())),
  ];
}

/**
 * The earlier line, with the words marked that have changed.
 * @param {Instruction} each
 */
export function changeFacts(each) {
  const change = changes.get(each);
  if (removed.has(each)) return titled("Removed", faint("Only the first module has it."));
  if (colorings.change?.classOf(each).label === "added") {
    return titled("Added", faint("Only the second module has it."));
  }
  if (!change) return null;
  const kept = new Set(each.line.split(WORD_BORDERS));
  const replaced = new Set(change.replaced.map((name) => `%${name}`));
  const words = change.line.split(WORD_BORDERS).map((word) => {
    const isGone = NOT_COMPARED.test(word) ? replaced.has(word) : word && !kept.has(word);
    return isGone ? html("del", {}, word) : word;
  });
  return titled(
    "Changed",
    faint(`In its ${change.aspects.join(", ")}. It was:`),
    html("pre", {}, words),
  );
}
