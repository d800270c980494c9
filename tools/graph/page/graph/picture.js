// Makes the boxes and edges of some instructions, and lays them out with dagre.

import { fusedBy } from "../model/module.js";
import { sinksOf, sourcesOf, wholeOf } from "../model/neighbourhood.js";
import { clipped } from "../spelling.js";
import { linesOf, PADDING, sizeOf } from "./box_text.js";

const SPACING = { nodesep: 18, edgesep: 10, ranksep: 48, marginy: 20 };
const WIDEST_EDGE_GAP = 36;
const ORIGIN = { x: 0, y: 0 };
// Heavier than all the edges of a box together.
const PINNING_WEIGHT = 1000;

/**
 * @param {Instruction[]} shown
 * @param {Instruction[]} opened the fusions whose inside is drawn too
 * @param {Instruction | undefined} caller
 * @param {boolean} isInner whether it stands in the box of `caller`
 * @returns {Picture}
 */
export function makePicture(shown, opened, caller, isInner = false) {
  const boxes = new Map(shown.map((each) => [each, makeBox(each, opened, caller, isInner)]));
  const edges = [...boxes.values()].flatMap((box) => edgesInto(box, boxes));
  const cuts = [...boxes.values()].flatMap((box) => cutsAt(box, boxes));
  const picture = { ...layOut([...boxes.values()], edges, isInner), boxes, edges, cuts };
  attachEnds(picture);
  return picture;
}

/** @type {(each: Instruction, opened: Instruction[], caller: Instruction | undefined, isInner: boolean) => Box} */
const makeBox = (each, opened, caller, isInner) => {
  const fused = opened.includes(each) && fusedBy(each);
  const inside = fused && wholeOf(fused);
  const inner = inside ? makePicture(inside, opened, each, true) : undefined;
  const lines = linesOf(each, caller, Boolean(inner));
  const text = sizeOf(lines);
  return {
    ...ORIGIN,
    width: Math.max(text.width, inner ? inner.width + 2 * PADDING.x : 0),
    height: text.height + (inner?.height ?? 0),
    instruction: each,
    caller: isInner ? caller : undefined,
    lines,
    inner,
  };
};

/**
 * Where the origin of a box's inner picture lies, in the picture that the box is in.
 * @param {Box} box
 */
export const innerOrigin = ({ x, y, height, inner }) => ({
  x: x - (inner?.width ?? 0) / 2,
  y: y - height / 2,
});

/** @type {(to: Box, boxes: Map<Instruction, Box>) => Edge[]} */
const edgesInto = (to, boxes) => {
  const { operands, waitsFor, formerOperands } = to.instruction;
  /** @type {(source: Instruction, style: Edge["style"], label?: string, inlet?: Box) => Edge[]} */
  const edge = (source, style, label = "", inlet = undefined) => {
    const from = boxes.get(source);
    return from ? [{ from, to, style, label, inlet, points: [], start: ORIGIN, end: ORIGIN }] : [];
  };
  const inner = [...(to.inner?.boxes.values() ?? [])];
  const dataEdges = to.inner
    ? operands.flatMap((source, number) => {
        const inlet = inner.find((each) => each.instruction.parameterNumber === number);
        return edge(source, "data", "", inlet);
      })
    : [...Map.groupBy(operands.keys(), (number) => operands[number])].flatMap(([source, numbers]) =>
        edge(source, "data", operands.length > 1 ? clipped(numbers.join(","), 8) : ""),
      );
  return [
    ...dataEdges,
    ...waitsFor.flatMap((source) => edge(source, "control")),
    ...formerOperands.flatMap((source) => edge(source, "former")),
  ];
};

/** @type {(each: Instruction, side: Cut["side"]) => Instruction[]} */
export const neighboursOn = (each, side) => (side === "user" ? sinksOf(each) : sourcesOf(each));

/** @type {(box: Box, boxes: Map<Instruction, Box>) => Cut[]} */
const cutsAt = (box, boxes) =>
  /** @type {const} */ (["operand", "user"]).flatMap((side) => {
    const count = neighboursOn(box.instruction, side).filter((each) => !boxes.has(each)).length;
    return count ? [{ box, side, count, at: ORIGIN }] : [];
  });

/**
 * Gives each box its centre, and each edge its `points`.
 * @param {Box[]} boxes
 * @param {Edge[]} edges
 * @param {boolean} pinsParameters whether those are kept in the top row, for edges from outside
 * @returns {Size}
 */
function layOut(boxes, edges, pinsParameters) {
  const graph = new dagre.graphlib.Graph();
  graph.setGraph(SPACING);
  /** @param {Box} box */
  const id = (box) => `n${box.instruction.number}`;
  for (const box of boxes) graph.setNode(id(box), { width: box.width, height: box.height });
  for (const { from, to } of edges) graph.setEdge(id(from), id(to), {});
  const pinned = boxes.filter((box) => pinsParameters && box.instruction.opcode === "parameter");
  if (pinned.length) graph.setNode("pin", { width: 1, height: 1 });
  for (const box of pinned) graph.setEdge("pin", id(box), { weight: PINNING_WEIGHT });
  dagre.layout(graph);

  const pinRow = pinned.length ? SPACING.ranksep : 0;
  /** @param {Point} point */
  const raised = ({ x, y }) => ({ x, y: y - pinRow });
  for (const box of boxes) Object.assign(box, raised(graph.node(id(box))));
  for (const edge of edges) {
    edge.points = graph.edge(id(edge.from), id(edge.to)).points.slice(1, -1).map(raised);
  }
  return { width: graph.graph().width, height: graph.graph().height - pinRow };
}

/**
 * dagre aims edges at a box's centre. This spreads them along its upper and its lower side.
 * @param {Picture} picture
 */
function attachEnds({ edges, cuts }) {
  /** @type {{box: Box, side: number, towards: number, place: (at: Point) => void}[]} */
  const ends = [];
  for (const edge of edges) {
    const { from, to, points, inlet } = edge;
    const [first, last] = [(points.at(1) ?? to).x, (points.at(-2) ?? from).x];
    ends.push({ box: from, side: +1, towards: first, place: (at) => (edge.start = at) });
    if (inlet) {
      const { x, y } = innerOrigin(to);
      edge.end = { x: x + inlet.x, y: y + inlet.y - inlet.height / 2 };
    } else {
      ends.push({ box: to, side: -1, towards: last, place: (at) => (edge.end = at) });
    }
  }
  for (const cut of cuts) {
    const side = cut.side === "user" ? +1 : -1;
    ends.push({ box: cut.box, side, towards: Number.MAX_VALUE, place: (at) => (cut.at = at) });
  }
  const sides = Map.groupBy(ends, ({ box, side }) => `${box.instruction.number} ${side}`);
  for (const own of sides.values()) {
    own.sort((a, b) => a.towards - b.towards);
    for (const [number, { box, side, place }] of own.entries()) {
      const gap = Math.min(WIDEST_EDGE_GAP, (box.width - 2 * PADDING.x) / own.length);
      place({
        x: box.x + (number - (own.length - 1) / 2) * gap,
        y: box.y + (side * box.height) / 2,
      });
    }
  }
}

/**
 * The text of the last of `path`, which is inside those before it, in the outermost picture.
 * @param {Picture | undefined} picture
 * @param {Instruction[]} path
 * @returns {Area | undefined}
 */
export function areaOf(picture, [first, ...rest]) {
  const box = picture?.boxes.get(first);
  if (!box?.inner) return box;
  const inside = areaOf(box.inner, rest);
  const { x, y } = innerOrigin(box);
  if (inside) return { ...inside, x: x + inside.x, y: y + inside.y };
  return { x: box.x, y: box.y + box.inner.height / 2, ...sizeOf(box.lines) };
}
