// Finding instructions. Every count on the page opens a query that finds just those instructions.

import { describeGroups, describeTiles } from "../spelling.js";
import {
  changeText,
  collectives,
  colorings,
  costOf,
  costText,
  placesByInstruction,
  resharded,
  tilesByLabel,
  uncounted,
  unknownTrips,
} from "./findings.js";
import { instructions } from "./module.js";

/**
 * How far an instruction is from what a word asks for: Infinity if it does not match.
 * @typedef {(each: Instruction) => number} Distance
 */

/** @type {Record<string, {has(each: Instruction): boolean}>} */
const STATES = {
  resharded,
  collective: collectives,
  uncounted,
  "unknown-trips": unknownTrips,
};

/** What the key calls `is:resharded`. */
export const RESHARDED_LABEL = "sharded otherwise than its operand";

/** @param {Instruction} each */
const placesOf = (each) => placesByInstruction.get(each) ?? [];

/**
 * These take a whole value, so `op:reduce` is not all-reduce. A `*` stands for any text.
 * @type {Record<string, (each: Instruction) => string[]>}
 */
const WHOLE_FIELDS = {
  op: (each) => [each.opcode],
  in: (each) => [each.computation.name],
  is: (each) => Object.keys(STATES).filter((state) => STATES[state].has(each)),
  scope: (each) => placesOf(each).flatMap((place) => place.scopes),
  line: (each) => placesOf(each).map((place) => place.line),
  direction: (each) => placesOf(each).map((place) => place.direction),
};
for (const { name, classOf } of Object.values(colorings)) {
  WHOLE_FIELDS[name] = (each) => [classOf(each).label];
}

/** @type {Record<string, (each: Instruction) => string>} */
const TEXT_FIELDS = {
  name: (each) => each.name,
  // With and without layouts, so that a shape can be pasted from the dump.
  shape: (each) => `${each.shape} ${/ = (.*?) [\w.-]+\(/.exec(each.line)?.[1] ?? ""}`,
  source: (each) => each.stack.join(" "),
};

/**
 * Where a word without a field is sought, the most telling first. After these comes the line.
 * @type {((each: Instruction) => string)[]}
 */
const PLAIN_TEXTS = [
  TEXT_FIELDS.name,
  (each) => each.opcode,
  (each) => each.shape,
  TEXT_FIELDS.source,
  (each) => each.opName,
  (each) => colorings.kind.classOf(each).label,
  (each) => each.details.join(" "),
  (each) => each.calls.map(({ role, callee }) => `${role}: ${callee.name}`).join(" "),
  (each) => {
    const collective = collectives.get(each);
    return collective ? `${describeGroups(collective)} ${collective.reason}` : "";
  },
  changeText,
];

const WORD = /(\w+):("(?:[^"\\]|\\.)*")(?!\S)|\S+/g;
// What the page adds to text: the arrow of a link, and the dots where it is cut short.
const DECORATION = /^[‹›]$|(?<=[^.])(\.{3}|…)$/;

/**
 * The query for all that have this value in a field.
 * @type {(field: string, value: string) => string}
 */
export const queryFor = (field, value) =>
  `${field}:${/^[^\s"%][^\s"]*$/.test(value) ? value : JSON.stringify(value)}`;

/**
 * The instructions that match every word: the closest first, and among those the costliest.
 * @param {string} query
 */
export function search(query) {
  const words = asTiles(query) ?? [...query.matchAll(WORD)].map(readWord);
  const isPhrased = asPhrase(query.toLowerCase());
  const found = [];
  for (const each of instructions) {
    let distance = 0;
    for (const word of words) if (distance < Infinity) distance += word(each);
    if (distance < Infinity || isPhrased(each)) {
      const { flops = 0, bytes_moved: moved = 0 } = costOf(each) ?? {};
      found.push({ each, distance: Math.min(distance, Number.MAX_VALUE), flops, moved });
    }
  }
  found.sort((a, b) => a.distance - b.distance || b.flops - a.flops || b.moved - a.moved);
  return found.map(({ each }) => each);
}

/**
 * `dimension 0 in 4` is one condition: nearly any instruction has each of its words.
 * @param {string} query
 * @returns {Distance[] | undefined}
 */
function asTiles(query) {
  const labels = new Set();
  for (const [label, tiles] of tilesByLabel) {
    if (`, ${describeTiles(tiles)}, `.includes(`, ${query}, `)) labels.add(label);
  }
  if (!labels.size || !query.includes(" ")) return undefined;
  return [(each) => (labels.has(colorings.sharding.classOf(each).label) ? 0 : Infinity)];
}

/**
 * A row of a key, or a figure in a box, may be typed as it stands.
 * @param {string} phrase in lower case
 * @returns {(each: Instruction) => boolean}
 */
function asPhrase(phrase) {
  if (/^[\d.]+ \w?(flop|i?b)\b\S*( sent| moved)?( · .*)?$/.test(phrase)) {
    return (each) => ` ${costText(each).toLowerCase()}`.includes(` ${phrase}`);
  }
  if (phrase === RESHARDED_LABEL) return (each) => resharded.has(each);
  const tests = Object.values(colorings).flatMap(({ key, classOf }) => {
    const named = key.find(({ label }) => label.toLowerCase() === phrase);
    return named ? [{ classOf, named }] : [];
  });
  return (each) => tests.some(({ classOf, named }) => classOf(each) === named);
}

/**
 * @param {RegExpExecArray} match
 * @returns {Distance}
 */
function readWord([word, quotedField, quoted]) {
  const [, field = "", rest = ""] = /^(\w+):%?(.*)$/s.exec(word) ?? [];
  const value = quotedField ? unquoted(quoted) : rest;
  if (Object.hasOwn(WHOLE_FIELDS, field)) return inWholeField(field, value);
  if (Object.hasOwn(TEXT_FIELDS, field)) return inTexts([TEXT_FIELDS[field]], value);
  return anywhere(word.replace(/^%(?=.)/, "").replace(DECORATION, ""));
}

/** @param {string} quoted */
function unquoted(quoted) {
  try {
    return String(JSON.parse(quoted));
  } catch {
    return quoted.slice(1, -1);
  }
}

/** @type {(field: string, value: string) => Distance} */
const inWholeField = (field, value) => {
  const valuesOf = WHOLE_FIELDS[field];
  if (instructions.some((each) => valuesOf(each).includes(value))) {
    return (each) => (valuesOf(each).includes(value) ? 0 : Infinity);
  }
  const pattern = new RegExp(`^${escaped(value).replace(/(\\\*)+/g, ".*")}$`, "i");
  return (each) => (valuesOf(each).some((text) => pattern.test(text)) ? 0 : Infinity);
};

/** @param {string} text */
const escaped = (text) => text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");

/**
 * Line 4 is not line 48, and f16[8] is not bf16[8].
 * @param {string} text
 */
function patternOf(text) {
  const before = /^[a-z]+\d*\[/i.test(text) ? "(?<![a-z])" : "";
  return before + escaped(text) + (/:\d+$/.test(text) ? "(?!\\d)" : "");
}

/** @type {(texts: ((each: Instruction) => string)[], word: string) => Distance} */
const inTexts = (texts, word) => {
  const pattern = new RegExp(patternOf(word), "i");
  return (each) => {
    let best = Infinity;
    for (let rank = 0; rank < texts.length && rank < best; rank++) {
      const text = texts[rank](each);
      const isAll = text.length === word.length;
      if (pattern.test(text)) best = Math.min(best, isAll ? rank : texts.length + rank);
    }
    return best;
  };
};

/**
 * A piece of HLO text may leave out the `%` of names. A bare name does not find what uses it.
 * @type {(word: string) => Distance}
 */
const anywhere = (word) => {
  const inPlainTexts = inTexts(PLAIN_TEXTS, word);
  const pattern = patternOf(word).replace(/(=|\\[({]|\\\*\/)(?=\w)/g, "$1%?");
  const inLine = new RegExp(/^[\w.-]+$/.test(word) ? `${pattern}(?<!%[\\w.-]*)` : pattern, "i");
  return (each) => {
    const distance = inPlainTexts(each);
    return distance === Infinity && inLine.test(each.line) ? 2 * PLAIN_TEXTS.length : distance;
  };
};
