// What the pool's picture and the chat share.

export const byId = (id) => document.getElementById(id);

/** Makes an element. Strings among its children become text, never markup. */
export function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children.filter((child) => child !== null));
  return made;
}

/** Calls the coordinator with this tab's key. Paths are relative, so the page also works behind a path prefix. */
export function call(path, options = {}) {
  const key = sessionStorage.getItem("key");
  return fetch(path, { ...options, headers: { ...options.headers, ...(key && { authorization: `Bearer ${key}` }) } });
}
