// What the analyses found, to be looked up by instruction.

import { dotted, spellFigure } from "../spelling.js";
import { data, instructions } from "./module.js";

/**
 * @template {unknown[]} Rest
 * @template Value
 * @param {[number, ...Rest][] | undefined} rows
 * @param {(...rest: Rest) => Value} read
 */
function byInstruction(rows, read) {
  return new Map((rows ?? []).map(([number, ...rest]) => [instructions[number], read(...rest)]));
}

/** @type {(runs: number, flops: number, moved: number, sent: number, more: number) => Spent} */
const readSpent = (runs, flops, moved, sent, more) => ({
  runs,
  flops,
  bytes_moved: moved,
  collective_bytes: sent,
  is_lower_bound: Boolean(more),
});

export const ownCosts = byInstruction(data.costs?.own, readSpent);
const derivedCosts = byInstruction(data.costs?.derived, readSpent);

/** @param {Instruction} each */
export const costOf = (each) => derivedCosts.get(each) ?? ownCosts.get(each);

/**
 * As its box has it.
 * @param {Instruction} each
 */
export function costText(each) {
  const spent = costOf(each);
  if (!spent) return "";
  return dotted(
    spent.flops > 0 && spellFigure(spent, "flops"),
    spent.bytes_moved > 0 && `${spellFigure(spent, "bytes_moved")} moved`,
    spent.collective_bytes > 0 && `${spellFigure(spent, "collective_bytes")} sent`,
  );
}

/** @param {number[] | undefined} numbers */
export const numbered = (numbers) => new Set(numbers?.map((number) => instructions[number]));

export const unknownTrips = numbered(data.costs?.unknownTrips);
export const uncounted = numbered(data.costs?.uncounted);
export const removed = numbered(data.changes?.removed);
export const changes = byInstruction(data.changes?.changed, (line, aspects, replaced) => ({
  line,
  aspects,
  replaced,
}));

/** @param {Instruction} each */
export const changeText = (each) =>
  changes.has(each) ? `changed: ${changes.get(each)?.aspects.join(", ")}` : "";

export const tileShapes = byInstruction(data.shardings?.tileShapes, (shape) => shape);
export const resharded = byInstruction(data.shardings?.resharded, (positions) => positions);
export const tilesByLabel = new Map(data.shardings?.tiles);
export const collectives = new Map(
  data.collectives?.map((each) => [instructions[each.instruction], each]),
);
export const hasSourceLines = instructions.some((each) => each.stack.length);

/**
 * The places in the user's program that an instruction's cost falls to.
 * @type {Map<Instruction, {scopes: string[], line: string, direction: string}[]>}
 */
export const placesByInstruction = new Map();
for (const [scope, line, direction, members] of data.costs?.places ?? []) {
  const scopes = scope.map((_, depth) => scope.slice(0, depth + 1).join("/"));
  for (const each of numbered(members)) {
    if (!placesByInstruction.has(each)) placesByInstruction.set(each, []);
    placesByInstruction.get(each)?.push({ scopes, line, direction });
  }
}

/** @type {Record<string, Coloring>} */
export const colorings = Object.fromEntries(
  data.colorings.map(({ name, title, key, classes }) => {
    const all = key.map(([label, fill, border]) => ({ label, fill, border, count: 0 }));
    for (const number of classes) all[number].count++;
    /** @param {Instruction} each */
    const classOf = (each) => all[classes[each.number]];
    return [name, { name, title, key: all.filter((each) => each.count), classOf }];
  }),
);
