// The bars above and below the graph.

import { byId, html, refill } from "../elements.js";
import { computations, data } from "../model/module.js";
import { linkedTo } from "../navigation/current.js";
import { counted } from "../spelling.js";

const RADII = [1, 2, 3, 4, 6, 10];
const MOST_CRUMBS = 4;

/**
 * Each crumb leads back to the call that was taken.
 * @param {View} view
 */
export function showPath({ trail, computation }) {
  const crumbs = trail.slice(-MOST_CRUMBS).map((caller) => {
    const { name } = caller.computation;
    const link = html("a", { ...linkedTo(caller), title: `${name}, at ${caller.name}` }, name);
    return [link, html("span", {}, "›")];
  });
  const last = computation ?? computations[0];
  refill(
    byId("path"),
    trail.length > MOST_CRUMBS && html("span", {}, "… ›"),
    crumbs,
    html("a", { ...linkedTo(last), "aria-current": computation && "page" }, last.name),
  );
  byId("to-overview").ariaCurrent = computation ? null : "page";
}

/** @param {import("../graph/stage.js").Scene} scene */
export function showExtent({ computation, picture, extent, fitsWhole }) {
  const given = [data.opening.radius ?? [], /^\d/.test(extent) ? Number(extent) : []].flat();
  const radii = [...new Set([...RADII, ...given])].sort((a, b) => a - b);
  const choice = /** @type {HTMLSelectElement} */ (byId("extent"));
  refill(
    choice,
    html("option", { value: "whole", disabled: fitsWhole ? undefined : "" }, "Whole computation"),
    html("option", { value: "nearby" }, "Nearby"),
    radii.map((radius) => html("option", { value: radius }, `Within ${counted(radius, "edge")}`)),
  );
  choice.value = extent;
  const total = counted(computation.instructions.length, "instruction");
  byId("status").textContent = extent === "whole" ? total : `${picture.boxes.size} of ${total}`;
}
