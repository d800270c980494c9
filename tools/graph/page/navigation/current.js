// The present view, and the two things that follow it everywhere: colours and links.

import { elementsIn, html } from "../elements.js";
import { colorings } from "../model/findings.js";
import { instructions } from "../model/module.js";
import { addressLike, addressOf, readAddress } from "./address.js";

export const current = { view: readAddress("").view };

/** @param {{fill: string, border: string}} colors */
export const colorStyle = ({ fill, border }) => `--fill: ${fill}; --border: ${border}`;

/**
 * The attributes that give an element the colour of an instruction, now and after a change.
 * @param {Instruction} each
 */
export const paintedAs = (each) => ({
  "data-paint": each.number,
  style: colorStyle(colorings[current.view.colorBy].classOf(each)),
});

/**
 * The attributes of a link. Without a target it leads to the overview.
 * @param {Instruction | Computation} [target]
 * @param {Instruction} [via] the caller to enter the target's computation by
 */
export const linkedTo = (target, via) => ({
  href: addressLike(addressOf(target), current.view),
  "data-link": addressOf(target),
  "data-via": via?.number,
});

/** @param {string} query */
export const searchingFor = (query) => ({
  href: addressLike(addressOf(), current.view, query),
  "data-search": query,
});

/** @type {(query: string, ...content: Content[]) => HTMLElement} */
export const searchLink = (query, ...content) => html("a", searchingFor(query), content);

/** Brings what was made under another view up to date. */
export function refreshColorsAndLinks() {
  for (const each of elementsIn(document, "[data-paint]")) {
    each.setAttribute("style", paintedAs(instructions[Number(each.dataset.paint)]).style);
  }
  for (const each of elementsIn(document, "a[data-link], a[data-search]")) {
    const { link = addressOf(), search: query } = each.dataset;
    each.setAttribute("href", addressLike(link, current.view, query));
  }
}
