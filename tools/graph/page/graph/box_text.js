// What a box says, and the room that takes.

import { changeText, colorings, costText } from "../model/findings.js";
import { fusedBy } from "../model/module.js";
import { wholeOf } from "../model/neighbourhood.js";
import { passedIn } from "../model/passing.js";
import { addressOf } from "../navigation/address.js";
import { clipped } from "../spelling.js";

const FONT_FAMILY = "Helvetica, Arial, sans-serif";
export const TYPE = {
  name: { font: `bold 13px ${FONT_FAMILY}`, height: 17 },
  heading: { font: `12px ${FONT_FAMILY}`, height: 16 },
  small: { font: `11px ${FONT_FAMILY}`, height: 14 },
  callee: { font: `11px ${FONT_FAMILY}`, height: 15 },
};
export const PADDING = { x: 10, y: 6 };
const MOST_CALLS = 8;
const ruler = /** @type {CanvasRenderingContext2D} */ (
  document.createElement("canvas").getContext("2d")
);

/** @param {Instruction} each */
export function canOpenInPlace(each) {
  const fused = fusedBy(each);
  return Boolean(fused && wholeOf(fused));
}

/** @type {(text: string) => TextLine[]} */
const smallLine = (text) => (text ? [{ type: "small", text }] : []);

/** @type {(text: string, attributes: Attributes) => TextLine} */
const linkLine = (text, attributes) => ({ type: "callee", text, attributes });

/** @param {Instruction} each */
function changeLabel(each) {
  const label = colorings.change?.classOf(each).label ?? "";
  return label === "unchanged" ? "" : clipped(changeText(each) || label, 60);
}

/**
 * @param {Instruction} each
 * @param {Instruction | undefined} caller the one that its computation was entered by
 * @param {boolean} isOpen
 * @returns {TextLine[]}
 */
export function linesOf(each, caller, isOpen) {
  const calls = each.calls.filter((call) => !call.operator).slice(0, MOST_CALLS);
  const [passed] = caller ? passedIn(each, [caller]) : [];
  const feeder = passed && !(passed.value.isInlined && fusedBy(passed.caller)) && passed.value;
  const toggle = { "data-toggle": each.number };
  return [
    { type: "name", text: (each.isRoot ? "ROOT " : "") + clipped(each.name, 60) },
    { type: "heading", text: each.heading },
    ...smallLine(changeLabel(each)),
    ...(isOpen ? [] : each.details.flatMap(smallLine)),
    ...(feeder
      ? [linkLine(`‹ ${clipped(feeder.name, 48)}`, { "data-link": addressOf(feeder) })]
      : []),
    ...calls.map(({ role, callee }) =>
      linkLine(`${role}: ${clipped(callee.name, 48)} ›`, {
        "data-link": addressOf(callee),
        "data-via": each.number,
      }),
    ),
    ...(canOpenInPlace(each) ? [linkLine(isOpen ? "− close" : "+ open in place", toggle)] : []),
    ...smallLine(costText(each)),
    ...smallLine(each.origin),
  ];
}

/**
 * @param {TextLine[]} lines
 * @returns {Size}
 */
export function sizeOf(lines) {
  let width = 0;
  let height = 0;
  for (const { type, text } of lines) {
    ruler.font = TYPE[type].font;
    width = Math.max(width, ruler.measureText(text).width);
    height += TYPE[type].height;
  }
  return { width: width + 2 * PADDING.x, height: height + 2 * PADDING.y };
}
