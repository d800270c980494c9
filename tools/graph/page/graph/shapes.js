// Draws a picture that has been laid out.

import { elementsIn, svg } from "../elements.js";
import { removed } from "../model/findings.js";
import { addressOf } from "../navigation/address.js";
import { paintedAs } from "../navigation/current.js";
import { counted, grouped } from "../spelling.js";
import { PADDING, sizeOf, TYPE } from "./box_text.js";
import { innerOrigin } from "./picture.js";

// How far above and below the middle of a gap an edge bends.
const BEND = 18;
const STUB_LENGTH = 9;

/**
 * Frames come first, since edges run into them.
 * @param {Picture} picture
 * @returns {Content}
 */
export function drawPicture({ boxes, edges, cuts }) {
  const frames = [...boxes.values()].filter((box) => box.inner);
  const plain = [...boxes.values()].filter((box) => !box.inner);
  return [frames.map(drawFrame), edges.map(drawEdge), cuts.map(drawCut), plain.map(drawBox)];
}

/** @param {Box} box */
function drawFrame(box) {
  const { x, y } = innerOrigin(box);
  const inside = svg(
    "g",
    { transform: `translate(${x} ${y})` },
    box.inner && drawPicture(box.inner),
  );
  return [drawBox(box), inside];
}

/** @param {Box} box */
function drawBox({ instruction, caller, lines, inner, x, y, width, height }) {
  // A frame may be wider than the screen, and the camera goes to its middle.
  const left = PADDING.x + (inner ? (width - sizeOf(lines).width) / 2 : 0);
  let bottom = PADDING.y + (inner?.height ?? 0);
  const texts = lines.map(({ type, text, attributes }) => {
    bottom += TYPE[type].height;
    const style = `font: ${TYPE[type].font}`;
    return svg("text", { class: type, x: left, y: bottom - 4, style, ...attributes }, text);
  });
  const classes = [
    instruction.isRoot && "root",
    inner && "frame",
    removed.has(instruction) && "gone",
  ];
  return svg(
    "g",
    {
      class: ["box", ...classes.filter(Boolean)].join(" "),
      transform: `translate(${x - width / 2} ${y - height / 2})`,
      "data-link": addressOf(instruction),
      "data-via": caller?.number,
      "data-about": instruction.number,
    },
    svg("rect", { width, height, rx: 6, ...paintedAs(instruction) }),
    texts,
  );
}

/** @param {Edge} edge */
function drawEdge({ from, to, style, label, points, start, end }) {
  const passed = points.filter((_, number) => number % 2);
  let path = `M${start.x} ${start.y}`;
  let last = start;
  for (const [number, point] of [...passed, end].entries()) {
    // It runs straight through a row, and only bends in the gap below.
    const y = points[2 * number].y - 4;
    const top = Math.max(last.y, y - BEND);
    path += `V${top}C${last.x} ${y} ${point.x} ${y - 4} ${point.x} ${y + BEND}`;
    last = point;
  }
  const isGone = removed.has(to.instruction);
  return svg(
    "g",
    {
      class: `edge ${isGone ? "former" : style}`,
      "data-about": `${from.instruction.number} ${to.instruction.number}`,
    },
    svg("path", { d: `${path}V${end.y}` }),
    label && svg("text", { x: end.x + 5 + 3 * label.length, y: end.y - 4 }, label),
  );
}

/** @param {Cut} cut */
function drawCut({ box, side, count, at: { x, y } }) {
  const label = `+${grouped(count)}`;
  const direction = side === "user" ? +1 : -1;
  const [width, height] = [8 + 6 * label.length, 14];
  const middle = y + direction * (STUB_LENGTH + height / 2);
  return svg(
    "g",
    { class: "cut", "data-reveal": box.instruction.number, "data-side": side },
    svg("title", {}, `${counted(count, `more ${side}`)}. Click to draw more.`),
    svg("path", { d: `M${x} ${y}v${direction * STUB_LENGTH}` }),
    svg("rect", { x: x - width / 2, y: middle - height / 2, width, height, rx: height / 2 }),
    svg("text", { x, y: middle + 4 }, label),
  );
}

/**
 * Marks the box and the edges of the chosen instruction.
 * @param {Element} drawn
 * @param {Instruction | undefined} chosen
 */
export function markChosen(drawn, chosen) {
  for (const each of elementsIn(drawn, "[data-about]")) {
    each.classList.toggle("chosen", each.matches(`[data-about~="${chosen?.number}"]`));
  }
}
