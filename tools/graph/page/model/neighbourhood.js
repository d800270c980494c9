// Choosing what to draw of a computation.

/**
 * @typedef {object} Reach
 * @property {number} radius
 * @property {boolean} turns whether it takes in siblings: other users of an operand, say
 * @property {number} widestFan it does not spread through an instruction with more edges
 * @property {number} widestRow
 * @property {number} mostBoxes
 */

/** What leads to an instruction and follows from it, as far as that fits a screen. */
export const NEARBY = { radius: 4, turns: false, widestFan: 8, widestRow: 4, mostBoxes: 28 };

/** @type {(radius: number) => Reach} */
export const withinRadius = (radius) => ({
  radius,
  turns: true,
  widestFan: 32,
  widestRow: Infinity,
  mostBoxes: 120,
});

// The layout's time grows with the boxes, and with the rows that edges pass on their way.
const MOST_BOXES = 300;
const MOST_EDGE_LENGTH = 3000;

/** @param {Instruction} each */
export const sourcesOf = (each) =>
  [...new Set([...each.operands, ...each.waitsFor, ...each.formerOperands])].filter(
    (source) => !source.isInlined,
  );

/** @param {Instruction} each */
export const sinksOf = (each) => [
  ...new Set([...each.users, ...each.awaitedBy, ...each.formerUsers]),
];

/**
 * @param {Instruction} focus
 * @param {Reach} reach
 */
export function neighbourhood(focus, { radius, turns, widestFan, widestRow, mostBoxes }) {
  const found = new Map([[focus, { distance: 0, row: 0 }]]);
  const widths = new Map([[0, 1]]);
  for (const [current, { distance, row }] of found) {
    if (distance === radius) break;
    const sides = [
      { side: sourcesOf(current), next: row - 1 },
      { side: sinksOf(current), next: row + 1 },
    ];
    for (const { side, next } of sides) {
      if (side.length > widestFan && current !== focus) continue;
      if (!turns && Math.abs(next) < Math.abs(row)) continue;
      for (const each of side.slice(0, widestFan)) {
        const width = widths.get(next) ?? 0;
        const isNew = !found.has(each) && each.computation === focus.computation;
        if (isNew && width < widestRow && found.size < mostBoxes) {
          found.set(each, { distance: distance + 1, row: next });
          widths.set(next, width + 1);
        }
      }
    }
  }
  return [...found.keys()];
}

/**
 * The boxes of the whole computation, or null if they could not be laid out in a moment.
 * @param {Computation} computation
 */
export function wholeOf(computation) {
  const boxes = computation.instructions.filter((each) => !each.isInlined);
  if (boxes.length > MOST_BOXES) return null;
  const heights = new Map();
  let length = 0;
  for (const each of boxes.toReversed()) {
    const below = sinksOf(each).map((sink) => heights.get(sink) ?? 0);
    heights.set(each, Math.max(0, ...below) + 1);
    for (const height of below) length += heights.get(each) - height;
  }
  return length > MOST_EDGE_LENGTH ? null : boxes;
}
