// The keyboard. index.html lists the keys for the reader.

import { byId, elementsIn } from "../elements.js";
import { toggleFusion, visit } from "../showing.js";
import { current } from "./current.js";
import { WALKS } from "./walking.js";

/** @typedef {Record<string, () => void>} Keys */

const searchBox = /** @type {HTMLInputElement} */ (byId("search"));
const keyList = /** @type {HTMLDialogElement} */ (byId("keys"));

/** From here the arrows follow edges, and Tab goes on into the details. */
export const focusDetails = () => byId("details").focus({ preventScroll: true });

/** @param {Element} panel */
const rowsIn = (panel) => elementsIn(panel, ".row, .more").filter((each) => each.checkVisibility());

/** @param {HTMLElement | undefined} row */
function choose(row) {
  row?.click();
  if (row?.dataset.link) focusDetails();
}

/** @returns {Keys} */
function keysOfSearch() {
  const rows = rowsIn(byId("list"));
  const shown = rows.find((each) => each.matches(".instructions [aria-current]"));
  return {
    Enter: () => choose(rows[0]),
    ArrowDown: () => (shown ?? rows[0])?.focus(),
    Escape: focusDetails,
  };
}

/**
 * @param {HTMLElement} row
 * @returns {Keys}
 */
function keysOfRow(row) {
  const panel = row.closest("#list, #key, #details, #overview") ?? row;
  const rows = rowsIn(panel);
  const position = rows.indexOf(row);
  const above = rows[position - 1] ?? (panel === byId("list") ? searchBox : row);
  return {
    ...keysOfPage(),
    ArrowUp: () => above.focus(),
    ArrowDown: () => rows[position + 1]?.focus(),
    Enter: () => choose(row),
  };
}

/** @returns {Keys} */
function keysOfPage() {
  /** @param {string} id */
  const press = (id) => () => byId(id).click();
  return {
    "/": () => searchBox.select(),
    "?": () => keyList.showModal(),
    Escape: focusDetails,
    "[": press("back"),
    "]": press("forward"),
    g: press("to-overview"),
    f: press("fit"),
    "+": press("zoom-in"),
    "=": press("zoom-in"),
    "-": press("zoom-out"),
  };
}

/**
 * @param {HTMLElement} target
 * @returns {Keys}
 */
function keysOfGraph(target) {
  const { computation, instruction, trail } = current.view;
  if (!computation) return {};
  const caller = trail.slice(-1);
  /** @type {(next: Instruction | undefined, via?: Instruction) => void} */
  const move = (next, via) => {
    if (next) visit(next, via);
    focusDetails();
  };
  const walks = Object.entries(WALKS).map(([key, walk]) => [
    key,
    () => move(instruction ? walk(instruction, caller) : computation.root),
  ]);
  const callee =
    instruction?.calls.findLast(({ role }) => role === "body") ?? instruction?.calls[0];
  return {
    ...Object.fromEntries(walks),
    ...(!target.matches("a, button, summary") && {
      Enter: () => move(callee?.callee.root, instruction),
    }),
    u: () => move(caller[0]),
    o: () => instruction && toggleFusion(instruction),
  };
}

/** @param {KeyboardEvent} event */
export function onKey(event) {
  const target = /** @type {HTMLElement} */ (event.target);
  if (event.ctrlKey || event.metaKey || event.altKey || event.defaultPrevented) return;
  if (keyList.open || (target.matches("select") && /^(\w|Arrow\w+|Enter)$/.test(event.key))) return;
  const others = target.matches(".row, .more") ? keysOfRow(target) : keysOfPage();
  const keys = target === searchBox ? keysOfSearch() : { ...keysOfGraph(target), ...others };
  if (Object.hasOwn(keys, event.key)) {
    event.preventDefault();
    keys[event.key]();
  }
}
