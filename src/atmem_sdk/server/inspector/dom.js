// A minimal virtual DOM. Strings become text nodes only, so user data is never parsed as HTML.

const DOM_PROPERTIES = ["value", "selected"];
const FOCUSABLE_SELECTOR = "a[href], button";
const vnodeByNode = new WeakMap();
let shouldKeepSelection = false;

/**
 * Creates a virtual node, in hyperscript notation. `selector` is a tag with optional classes,
 * such as "p.note". `props.key` identifies the node among its siblings.
 */
export function h(selector, props, ...children) {
  const [tag, ...classes] = selector.split(".");
  const { key, ...otherProps } = props ?? {};
  otherProps.class = [...classes, otherProps.class].filter(Boolean).join(" ") || null;
  return { tag, key, props: otherProps, children: children.flat(Infinity) };
}

/** Patches `root`. With `keepSelection`, selected nodes are marked stale instead of changed. */
export function patchRoot(root, children, { keepSelection }) {
  shouldKeepSelection = keepSelection;
  patchChildren(root, children);
}

function patchChildren(parent, children) {
  // Nodes that a browser extension inserted have no virtual node, and are not modified.
  const managedNodes = [...parent.childNodes].filter((node) => vnodeByNode.has(node));
  const oldNodes = new Map(managedNodes.map((node) => [vnodeByNode.get(node).id, node]));
  const vnodes = children.flatMap((child, index) => normalizeChild(child, index));
  const ids = new Set(vnodes.map((vnode) => vnode.id));
  const hasFocus = (node) => node.contains(document.activeElement);
  const focusedIndex = [...oldNodes.values()].findIndex(hasFocus);
  for (const [id, node] of oldNodes) if (!ids.has(id)) removeNode(node);

  let nextNode = parent.firstChild;
  for (const vnode of vnodes) {
    while (nextNode && !ids.has(vnodeByNode.get(nextNode)?.id)) nextNode = nextNode.nextSibling;
    const node =
      oldNodes.get(vnode.id) ?? (vnode.tag ? document.createElement(vnode.tag) : new Text());
    if (node === nextNode) nextNode = nextNode.nextSibling;
    else parent.insertBefore(node, nextNode);
    patchNode(node, vnode);
    if (vnode.props?.autofocus && !oldNodes.has(vnode.id)) node.focus();
  }
  if (focusedIndex >= 0 && document.activeElement === document.body)
    restoreFocus(parent, focusedIndex);
}

/** Returns zero or one virtual nodes. An empty child uses an index, so sibling IDs are stable. */
function normalizeChild(child, index) {
  if (child === null || child === undefined || child === false || child === "") return [];
  if (typeof child !== "object") return [{ id: `#${index}`, text: String(child) }];
  const id = child.key === undefined ? `#${index}` : `=${child.key}`;
  return [{ ...child, id: `${child.tag}${id}` }];
}

function patchNode(node, vnode) {
  const oldProps = vnodeByNode.get(node)?.props ?? {};
  vnodeByNode.set(node, vnode);
  if (!vnode.tag) {
    if (node.data !== vnode.text && !(node.data && markStaleIfSelected(node)))
      node.data = vnode.text;
    return;
  }
  node.removeAttribute("data-stale");
  for (const name of Object.keys({ ...oldProps, ...vnode.props })) {
    if (oldProps[name] !== vnode.props[name]) setProp(node, name, vnode.props[name]);
  }
  patchChildren(node, vnode.children);
  if (vnode.tag === "dialog" && !node.open) node.showModal();
}

function setProp(node, name, value) {
  if (name.startsWith("on") || DOM_PROPERTIES.includes(name)) {
    if (node[name] !== value) node[name] = value;
  } else if (name === "flexGrow")
    node.style.flexGrow = value; // The CSP forbids a style attribute.
  else if (name.startsWith("aria-") && typeof value === "boolean") node.setAttribute(name, value);
  else if (value === null || value === undefined || value === false) node.removeAttribute(name);
  else node.setAttribute(name, value === true ? "" : value);
}

function removeNode(node) {
  if (markStaleIfSelected(node)) return;
  node.close?.(); // A dialog restores the previous focus only if it is closed before removal.
  node.remove();
}

/** Returns true, and sets `data-stale`, if changing `node` would discard the text selection. */
function markStaleIfSelected(node) {
  const selection = getSelection();
  const isSelected =
    shouldKeepSelection && !selection.isCollapsed && selection.containsNode(node, true);
  if (isSelected) (node instanceof Text ? node.parentNode : node).setAttribute("data-stale", "");
  return isSelected;
}

/** Moves the focus to the child at `index`, after the focused child was removed. */
function restoreFocus(parent, index) {
  const child = parent.childNodes[index] ?? parent.lastChild;
  const target = child?.matches?.(FOCUSABLE_SELECTOR)
    ? child
    : child?.querySelector?.(FOCUSABLE_SELECTOR);
  (target ?? parent.closest("[tabindex]"))?.focus({ preventScroll: true });
}
