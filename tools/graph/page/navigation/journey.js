// The steps that the reader has taken, each with how it looked when it was left.

/**
 * A page of its own mirrors its steps in the browser's history. One in a frame does not, since
 * that history is the notebook's.
 * @template Memento
 */
export class Journey {
  /**
   * @param {() => Memento} remember
   * @param {(address: string, memento?: Memento) => void} arrive
   */
  constructor(remember, arrive) {
    this.remember = remember;
    this.arrive = arrive;
    this.usesHistory = window.top === window;
    /** @type {{address: string, memento?: Memento}[]} */
    this.steps = [];
    // After a reload the earlier steps are the browser's still, and only their looks are lost.
    this.position = Number((this.usesHistory && history.state?.position) || 0);
    this.replace(location.hash);
    if (this.usesHistory) window.addEventListener("popstate", () => this.followBrowser());
    else window.addEventListener("hashchange", () => this.followBrowser());
  }

  /** @param {number} direction -1 for back, +1 for forward */
  canGo(direction) {
    return this.position + direction >= 0 && this.position + direction < this.steps.length;
  }

  /** @param {number} direction */
  go(direction) {
    if (!this.canGo(direction)) return;
    if (this.usesHistory) history.go(direction);
    else this.returnTo(this.position + direction, this.steps[this.position + direction].address);
  }

  /** @param {string} address */
  add(address) {
    this.advance(address);
    if (this.usesHistory) history.pushState({ position: this.position }, "", address);
  }

  /** @param {string} address */
  replace(address) {
    this.steps[this.position] = { address };
    if (this.usesHistory) history.replaceState({ position: this.position }, "", address || null);
  }

  /** @param {string} address */
  advance(address) {
    this.steps[this.position].memento = this.remember();
    this.steps.length = ++this.position;
    this.steps.push({ address });
  }

  /**
   * @param {number} position
   * @param {string} address
   */
  returnTo(position, address) {
    this.steps[this.position].memento = this.remember();
    this.position = position;
    this.steps[position] ??= { address };
    this.arrive(address, this.steps[position].memento);
  }

  followBrowser() {
    const position = this.usesHistory ? history.state?.position : undefined;
    if (position === undefined) {
      // The reader has typed an address.
      this.advance(location.hash);
      this.replace(location.hash);
      this.arrive(location.hash);
    } else {
      this.returnTo(position, location.hash);
    }
  }
}
