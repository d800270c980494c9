// What differs between the two modules of `hlo-diff`.

import { html } from "../elements.js";
import { changeText, colorings } from "../model/findings.js";
import { instructions } from "../model/module.js";
import { faint, instructionRow, section, titled, whereabouts } from "../panels/rows.js";
import { clipped } from "../spelling.js";

const FIRST_DIFFERENCES = 6;
const LONGEST_ATTRIBUTE = 200;

/** @param {Instruction} each */
const differenceRow = (each) =>
  instructionRow(each, { about: [whereabouts(each), changeText(each)] });

/** @param {ChangeData} comparison */
export function differences({ heading }) {
  const byLabel = Map.groupBy(instructions, (each) => colorings.change.classOf(each).label);
  const lists = ["Removed", "Added", "Changed"].map((title) =>
    section(title, byLabel.get(title.toLowerCase()) ?? [], differenceRow, FIRST_DIFFERENCES),
  );
  const attributes = heading.map(([name, before, after]) => {
    const [was, is] = [before, after].map((each) => clipped(each, LONGEST_ATTRIBUTE) || "none");
    return html("p", { class: "code" }, `${name}: `, html("del", {}, was), " → ", is);
  });
  return [
    lists.some(Boolean)
      ? html("div", { class: "columns" }, lists)
      : titled("Differences", faint("The two modules have the same instructions.")),
    attributes.length > 0 && titled("The HloModule line", attributes),
  ];
}
