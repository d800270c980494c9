// Where the arrow keys lead in the graph.

import { sinksOf, sourcesOf } from "../model/neighbourhood.js";
import { passedIn } from "../model/passing.js";

/**
 * The last step along an edge. `siblings` are where the other edges on that side lead.
 * @type {{from: Instruction, siblings: Instruction[]} | undefined}
 */
let lastStep;

/**
 * To an operand or a user; back along the last edge if that is on this side.
 * @param {Instruction} from
 * @param {Instruction[]} siblings
 */
function stepAmong(from, siblings) {
  const target = siblings.find((each) => each === lastStep?.from) ?? siblings.at(0);
  if (target) lastStep = { from, siblings };
  return target;
}

/**
 * @param {Instruction} from
 * @param {number} direction
 */
function stepAside(from, direction) {
  const [user] = sinksOf(from);
  const siblings = lastStep?.siblings.includes(from) ? lastStep.siblings : user && sourcesOf(user);
  return siblings?.at((siblings.indexOf(from) + direction) % siblings.length);
}

/**
 * The edges go on beyond a computation: from a parameter to what is passed, from a root to its call.
 * @type {Record<string, (from: Instruction, caller: Instruction[]) => Instruction | undefined>}
 */
export const WALKS = {
  ArrowUp: (from, caller) =>
    stepAmong(from, sourcesOf(from)) ?? passedIn(from, caller).at(0)?.value,
  ArrowDown: (from, caller) =>
    stepAmong(from, sinksOf(from)) ?? (from.isRoot ? caller.at(0) : undefined),
  ArrowLeft: (from) => stepAside(from, -1),
  ArrowRight: (from) => stepAside(from, +1),
};
