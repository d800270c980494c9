// A sharding as a small picture of its tiles.

import { svg } from "../elements.js";
import { colorStyle } from "../navigation/current.js";
import { describeTiles, grouped } from "../spelling.js";

// Lines that come closer than this would blur, so only some of them are drawn.
const NARROWEST_TILE = 3;
const LABEL = { characterWidth: 6, height: 12 };

/**
 * The first dimension that is cut runs down, and the others across. If only the last of several
 * is cut, that runs across, as the columns of a matrix do.
 * @param {number[]} counts
 */
function gridOf(counts) {
  const first = counts.findIndex((count) => count > 1);
  const rows = first < 0 || (first > 0 && first === counts.length - 1) ? 1 : counts[first];
  return { rows, columns: counts.reduce((a, b) => a * b, 1) / rows };
}

/**
 * @param {number} count of tiles
 * @param {number} length
 */
function bordersOf(count, length) {
  const drawn = Math.min(count, Math.floor(length / NARROWEST_TILE));
  return Array.from({ length: drawn - 1 }, (_, number) => ((number + 1) * length) / drawn);
}

/**
 * Tiles bear the numbers of their devices, if there is room.
 * @param {Tiles} tiles
 * @param {ColorClass} colors
 * @param {Size} size
 */
export function drawTiles(tiles, colors, { width, height }) {
  const { rows, columns } = gridOf(tiles.counts);
  const [across, down] = [width / columns, height / rows];
  const names = tiles.devices.map((each) => {
    const all = each.join(",");
    const fits = each.length === tiles.copies && all.length * LABEL.characterWidth < across;
    return fits ? all : `${each[0]}${tiles.copies > 1 ? ` +${grouped(tiles.copies - 1)}` : ""}`;
  });
  const hasRoom =
    names.length === rows * columns &&
    down >= LABEL.height &&
    names.every((name) => name.length * LABEL.characterWidth < across);
  /** @type {(name: string, number: number) => SVGElement} */
  const label = (name, number) => {
    const [x, y] = [
      ((number % columns) + 0.5) * across,
      (Math.floor(number / columns) + 0.5) * down,
    ];
    return svg("text", { x, y }, name);
  };
  const borders = [
    ...bordersOf(columns, width).map((x) => `M${x} 0v${height}`),
    ...bordersOf(rows, height).map((y) => `M0 ${y}h${width}`),
  ];
  return svg(
    "svg",
    { class: "tiles", width, height, style: colorStyle(colors), role: "img" },
    svg("title", {}, describeTiles(tiles)),
    svg("rect", { width, height }),
    svg("path", { d: borders.join("") }),
    hasRoom && names.map(label),
  );
}
