// The graph in the middle of the page: what is drawn for a view, and where the camera goes.

import { byId, refill } from "../elements.js";
import { NEARBY, neighbourhood, wholeOf, withinRadius } from "../model/neighbourhood.js";
import { areaOf, makePicture, neighboursOn } from "./picture.js";
import { drawPicture, markChosen } from "./shapes.js";
import { Viewport } from "./viewport.js";

const MOST_REVEALED_AT_ONCE = 12;

/**
 * @typedef {object} Scene
 * @property {Computation} computation the one that is drawn, which may hold the view's in a fusion
 * @property {Instruction[]} path to the instruction in focus, through the opened fusions around it
 * @property {Instruction[]} revealed what the reader has asked for beyond the neighbourhood
 * @property {string} extent
 * @property {boolean} fitsWhole
 * @property {Picture} picture
 * @property {string} contents the same for two scenes that can share a picture
 */

export class Stage {
  constructor() {
    this.viewport = new Viewport(byId("canvas"), byId("picture"));
    /** @type {Scene | undefined} */
    this.scene = undefined;
    /** @type {Size} */
    this.size = this.viewport.bounds;
    new ResizeObserver(() => this.onResize()).observe(byId("stage"));
  }

  /**
   * Draws a view of `computation`, and leaves the camera where it is.
   * @param {View} view
   * @param {Computation} computation
   * @param {Instruction[]} revealed
   */
  draw(view, computation, revealed) {
    const around = view.instruction ? view.trail : [];
    const depth = around.findLastIndex((caller) => !view.opened.includes(caller)) + 1;
    const path = [...around.slice(depth), view.instruction ?? computation.root];
    const [focus] = path;
    const whole = wholeOf(focus.computation);
    const extent = view.extent === "whole" && !whole ? "nearby" : view.extent;
    const reach = extent === "nearby" ? NEARBY : withinRadius(Number(extent));
    const near = whole && extent === "whole" ? whole : neighbourhood(focus, reach);
    const shown = [...new Set([...near, focus, ...revealed])];
    const entered = view.trail[view.trail.length - path.length];
    const contents = [shown, view.opened, entered ? [entered] : []]
      .map((list) => list.map((each) => each.number).sort())
      .join(";");
    const kept = this.scene?.contents === contents ? this.scene.picture : undefined;
    const picture = kept ?? makePicture(shown, view.opened, entered);
    if (!kept) refill(byId("picture"), drawPicture(picture));
    markChosen(byId("picture"), view.instruction);
    const fitsWhole = Boolean(whole);
    this.scene = {
      computation: focus.computation,
      path,
      revealed,
      extent,
      fitsWhole,
      picture,
      contents,
    };
    return this.scene;
  }

  /**
   * Brings the focus of `scene` into sight, by as little movement as will do.
   * @param {Scene} scene
   * @param {Scene | undefined} former
   * @param {boolean} isChosen whether the reader has asked for the instruction in focus
   */
  follow({ picture, path, extent }, former, isChosen) {
    const { viewport } = this;
    this.size = viewport.bounds;
    const area = /** @type {Area} */ (areaOf(picture, path));
    const before = areaOf(former?.picture, path);
    if (former?.picture === picture) {
      const isClear = viewport.sees(area) && viewport.readableScale === viewport.camera.scale;
      if (isChosen && !isClear) viewport.show(picture, area, viewport.readableScale, true);
    } else if (before) {
      viewport.keep(before, area);
      viewport.show(picture, area, viewport.readableScale, true);
    } else {
      const [topmost] = [...picture.boxes.values()].sort((a, b) => a.y - b.y);
      viewport.open(picture, isChosen || extent !== "whole" ? area : topmost);
    }
  }

  /**
   * Draws some more of the operands or users of `each`, which stays where it is.
   * @param {View} view
   * @param {Instruction} each
   * @param {Cut["side"]} side
   */
  reveal(view, each, side) {
    if (!this.scene || !view.computation) return;
    const { picture, revealed } = this.scene;
    const hidden = neighboursOn(each, side).filter((other) => !picture.boxes.has(other));
    const more = [...revealed, ...hidden.slice(0, MOST_REVEALED_AT_ONCE)];
    const after = this.draw(view, view.computation, more).picture.boxes.get(each);
    const before = picture.boxes.get(each);
    if (before && after) this.viewport.keep(before, after);
  }

  fit() {
    if (this.scene) this.viewport.fit(this.scene.picture);
  }

  /** In a frame or a hidden tab, the page may start before it has any room to draw in. */
  onResize() {
    const { viewport, scene, size: former } = this;
    const size = viewport.bounds;
    if (!scene || !size.width || (size.width === former.width && size.height === former.height)) {
      return;
    }
    this.size = size;
    const area = /** @type {Area} */ (areaOf(scene.picture, scene.path));
    if (former.width) {
      const point = viewport.sees(area, former) ? area : viewport.middleOf(former);
      viewport.show(scene.picture, point, viewport.camera.scale);
    } else {
      viewport.open(scene.picture, area);
    }
  }
}
