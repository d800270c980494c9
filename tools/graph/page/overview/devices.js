// How the module is spread over devices: its shardings and its collectives.

import { collectives, colorings, tilesByLabel } from "../model/findings.js";
import { classRow, reshardedRow } from "../panels/key.js";
import { faint, instructionRow, paged, section, titled } from "../panels/rows.js";
import { drawTiles } from "../panels/tiles.js";
import { describeGroups, describeTiles, dotted, grouped, spellBytes } from "../spelling.js";

const TILES_IN_A_ROW = { width: 44, height: 28 };
const FIRST_LISTED = 8;

export function shardingList() {
  const coloring = colorings.sharding;
  const stated = coloring.key.flatMap((each) => {
    const tiles = tilesByLabel.get(each.label);
    return tiles ? [{ each, tiles }] : [];
  });
  const rows = paged(
    stated.sort((a, b) => b.each.count - a.each.count),
    ({ each, tiles }) =>
      classRow(coloring, each, drawTiles(tiles, each, TILES_IN_A_ROW), [describeTiles(tiles)]),
    FIRST_LISTED,
  );
  const title = dotted("Shardings", stated.length > 1 && grouped(stated.length));
  return stated.length > 0 && titled(title, rows, reshardedRow());
}

export function collectiveList() {
  /** @param {Collective} collective */
  const received = ({ bytes, trips }) => bytes * trips;
  const ranked = [...collectives].sort(([, a], [, b]) => received(b) - received(a));
  /** @param {[Instruction, Collective]} pair */
  const collectiveRow = ([each, collective]) =>
    instructionRow(each, {
      count: `${spellBytes(received(collective))}${collective.isLowerBound ? "+" : ""} received`,
      heading: dotted(each.opcode, describeGroups(collective), each.origin),
      about: [collective.reason],
      share: received(collective) / (received(ranked[0][1]) || 1),
    });
  const all = [...collectives.values()];
  const total = spellBytes(all.reduce((sum, each) => sum + received(each), 0));
  const more = all.some((each) => each.isLowerBound) ? " or more" : "";
  const list = section("Collectives", ranked, collectiveRow, FIRST_LISTED);
  if (list) list.firstElementChild?.after(faint(`Each device receives ${total}${more}.`));
  return list;
}
