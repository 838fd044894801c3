// What the pool's picture and the chat share.

export const byId = (id) => document.getElementById(id);

/** Makes an element. Strings among its children become text, never markup. */
export function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children.filter((child) => child !== null));
  return made;
}

/** Lets `update` know an element again after it has moved in its list. */
export function keyed(key, node) {
  node.dataset.key = key;
  return node;
}

/** Makes a parent's children equal to new ones, and touches only what differs, so that a selection survives. */
export function update(parent, children) {
  const identity = (node) => node.dataset?.key ?? node.nodeName;
  const wanted = new Set(children.map(identity));
  for (const old of [...parent.childNodes]) {
    if (!wanted.has(identity(old))) old.remove();
  }
  for (const [index, child] of children.entries()) {
    const old = parent.childNodes[index] ?? null;
    if (old && identity(old) === identity(child)) updateNode(old, child);
    else parent.insertBefore(child, old);
  }
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

function updateNode(old, model) {
  if (old.isEqualNode(model)) return;
  if (old.nodeType === Node.TEXT_NODE) {
    old.data = model.data;
    return;
  }
  for (const { name, value } of model.attributes) old.setAttribute(name, value);
  update(old, [...model.childNodes]);
}

/** Calls the coordinator with this tab's key. Paths are relative, so the page also works behind a path prefix. */
export function call(path, options = {}) {
  const key = sessionStorage.getItem("key");
  return fetch(path, { ...options, headers: { ...options.headers, ...(key && { authorization: `Bearer ${key}` }) } });
}
