// Making elements. Users' text only ever goes into text nodes and attribute values.

/** @param {string} id */
export const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/**
 * @template {Element} T
 * @param {T} element
 * @param {Attributes} attributes
 * @param {Content} content
 */
function filled(element, attributes, content) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== undefined) element.setAttribute(name, String(value));
  }
  if (Array.isArray(content)) for (const each of content) filled(element, {}, each);
  else if (content) element.append(content);
  return element;
}

/** @type {(tag: string, attributes?: Attributes, ...content: Content[]) => HTMLElement} */
export const html = (tag, attributes = {}, ...content) =>
  filled(document.createElement(tag), attributes, content);

/** @type {(tag: string, attributes?: Attributes, ...content: Content[]) => SVGElement} */
export const svg = (tag, attributes = {}, ...content) => {
  const element = document.createElementNS(byId("canvas").namespaceURI, tag);
  return filled(/** @type {SVGElement} */ (element), attributes, content);
};

/** @type {(element: Element, ...content: Content[]) => void} */
export const refill = (element, ...content) => {
  element.replaceChildren();
  filled(element, {}, content);
};

/** @type {(root: ParentNode, selector: string) => HTMLElement[]} */
export const elementsIn = (root, selector) =>
  /** @type {HTMLElement[]} */ ([...root.querySelectorAll(selector)]);
