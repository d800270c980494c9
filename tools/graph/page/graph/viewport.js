// Panning and zooming.

const MARGIN = 24;
const SCALES = { least: 0.02, most: 3 };
// Below this the smallest text has under 10 pixels.
const READABLE_SCALE = 0.91;
const SHORTEST_DRAG = 4;

/** @typedef {Point & {scale: number}} Camera */

/** @type {(a: PointerEvent, b: PointerEvent) => number} */
const apart = (a, b) => Math.hypot(a.clientX - b.clientX, a.clientY - b.clientY);

export class Viewport {
  /**
   * @param {HTMLElement} canvas
   * @param {HTMLElement} content
   */
  constructor(canvas, content) {
    this.canvas = canvas;
    this.content = content;
    /** @type {Camera} */
    this.camera = { x: 0, y: 0, scale: 1 };
    /** @type {Map<number, PointerEvent>} */
    this.pointers = new Map();
    canvas.addEventListener("wheel", (event) => this.onWheel(event), { passive: false });
    canvas.addEventListener("pointerdown", (event) => this.onDown(event));
    canvas.addEventListener("pointermove", (event) => this.onMove(event));
    for (const type of /** @type {const} */ (["pointerup", "pointercancel", "pointerleave"])) {
      canvas.addEventListener(type, (event) => this.pointers.delete(event.pointerId));
    }
  }

  get bounds() {
    return this.canvas.getBoundingClientRect();
  }

  /** The present scale if text can be read at it. */
  get readableScale() {
    return this.camera.scale < READABLE_SCALE ? 1 : this.camera.scale;
  }

  /** @param {Camera} camera */
  moveTo(camera, glides = false) {
    this.camera = camera;
    if (glides) getComputedStyle(this.content).transform; // A glide starts from what is in effect.
    this.content.classList.toggle("gliding", glides);
    this.content.style.transform = `translate(${camera.x}px, ${camera.y}px) scale(${camera.scale})`;
  }

  /** @param {number} factor */
  zoom(factor, aboutX = this.bounds.width / 2, aboutY = this.bounds.height / 2) {
    const { x, y, scale: former } = this.camera;
    const scale = Math.min(SCALES.most, Math.max(SCALES.least, former * factor));
    const ratio = scale / former;
    this.moveTo({ x: aboutX - (aboutX - x) * ratio, y: aboutY - (aboutY - y) * ratio, scale });
  }

  /** @param {Size} size */
  scaleToFit({ width, height }) {
    /** @param {number} length */
    const room = (length) => Math.max(length - 2 * MARGIN, MARGIN);
    return Math.min(1, room(this.bounds.width) / width, room(this.bounds.height) / height);
  }

  /**
   * Brings `point` to the middle, as far as that leaves no more of the canvas empty.
   * @param {Size} picture
   * @param {Point} point
   * @param {number} scale
   */
  show(picture, point, scale, glides = false) {
    /** @type {(room: number, length: number, centre: number) => number} */
    const offset = (room, length, centre) => {
      if (length + 2 * MARGIN <= room + 1) return (room - length) / 2;
      return Math.min(MARGIN, Math.max(room - length - MARGIN, room / 2 - centre));
    };
    const x = offset(this.bounds.width, picture.width * scale, point.x * scale);
    const y = offset(this.bounds.height, picture.height * scale, point.y * scale);
    this.moveTo({ x, y, scale }, glides);
  }

  /**
   * @param {Size} picture
   * @param {Point} point
   */
  open(picture, point) {
    const fitting = this.scaleToFit(picture);
    this.show(picture, point, fitting < READABLE_SCALE ? 1 : fitting);
  }

  /** @param {Size} picture */
  fit(picture) {
    this.show(picture, { x: 0, y: 0 }, this.scaleToFit(picture), true);
  }

  /**
   * After a new layout, puts a box where it was, so that the eye can follow it.
   * @param {Point} before
   * @param {Point} after
   */
  keep(before, after) {
    const { x, y, scale } = this.camera;
    this.moveTo({
      x: x + (before.x - after.x) * scale,
      y: y + (before.y - after.y) * scale,
      scale,
    });
  }

  /**
   * What is in the middle of a canvas of this size.
   * @param {Size} size
   */
  middleOf({ width, height }) {
    const { x, y, scale } = this.camera;
    return { x: (width / 2 - x) / scale, y: (height / 2 - y) / scale };
  }

  /**
   * @param {Area} area
   * @param {Size} size of the canvas
   */
  sees(area, size = this.bounds) {
    const [middle, { scale }] = [this.middleOf(size), this.camera];
    return (
      2 * Math.abs(area.x - middle.x) + area.width <= size.width / scale &&
      2 * Math.abs(area.y - middle.y) + area.height <= size.height / scale
    );
  }

  /** @param {WheelEvent} event */
  onWheel(event) {
    event.preventDefault();
    // A pinch on a touchpad comes as small steps with the Ctrl key.
    const step = event.deltaY * (event.deltaMode ? 30 : 1) * (event.ctrlKey ? 5 : 1);
    const { left, top } = this.bounds;
    const factor = Math.exp(-Math.max(-200, Math.min(200, step)) / 500);
    this.zoom(factor, event.clientX - left, event.clientY - top);
  }

  /** @param {PointerEvent} event */
  onDown(event) {
    if (event.button === 0) this.pointers.set(event.pointerId, event);
  }

  /** @param {PointerEvent} event */
  onMove(event) {
    const last = this.pointers.get(event.pointerId);
    if (!last || (last.type === "pointerdown" && apart(event, last) < SHORTEST_DRAG)) return;
    // From here on it is a drag, and the click that ends it goes to no box.
    this.canvas.setPointerCapture(event.pointerId);
    this.pointers.set(event.pointerId, event);
    const other = [...this.pointers.values()].find((each) => each !== event);
    if (other) {
      const { left, top } = this.bounds;
      const factor = apart(event, other) / (apart(last, other) || 1);
      this.zoom(factor, other.clientX - left, other.clientY - top);
    } else {
      const { x, y, scale } = this.camera;
      const [dx, dy] = [event.clientX - last.clientX, event.clientY - last.clientY];
      this.moveTo({ x: x + dx, y: y + dy, scale });
    }
  }
}
