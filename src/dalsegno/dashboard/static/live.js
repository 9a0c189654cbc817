// Keeps a page up to date by patching it in place, so that focus, open folds and typing all survive.
// Every page works without this file.

import { hasTyping, restoreDrafts } from "./drafts.js";
import { watchControls } from "./guard.js";

const main = document.getElementById("main");
const offline = document.getElementById("offline");

const key = (node) => node.getAttribute?.("id") ?? null;
const OURS = ["open", "style", "aria-disabled"]; // attributes that the person or these scripts set

function patch(node, fresh) {
  if (node.isEqualNode(fresh)) return;
  if (node.nodeType !== Node.ELEMENT_NODE) {
    node.nodeValue = fresh.nodeValue;
  } else if (!node.matches("textarea, select, input:not([type=hidden])")) {
    patchAttributes(node, fresh);
    if ("stable" in node.dataset) patchInPlace(node, fresh);
    else patchChildren(node, fresh);
  }
}

function patchAttributes(node, fresh) {
  for (const name of new Set([...node.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (OURS.includes(name) || value === node.getAttribute(name)) continue;
    if (value === null) node.removeAttribute(name);
    else node.setAttribute(name, value);
  }
}

// Children with an id are matched by it, and the others by their place.
function patchChildren(node, fresh) {
  const keyed = new Map([...node.children].filter(key).map((child) => [key(child), child]));
  let next = node.firstChild;
  const dropUntil = (stop) => {
    while (next !== stop) {
      const gone = next;
      next = next.nextSibling;
      keyed.delete(key(gone));
      drop(gone);
    }
  };
  for (const wanted of [...fresh.childNodes]) {
    if (keyed.has(key(wanted))) dropUntil(keyed.get(key(wanted)));
    if (next?.nodeName === wanted.nodeName && key(next) === key(wanted)) {
      patch(next, wanted);
      next = next.nextSibling;
    } else {
      node.insertBefore(wanted, next);
    }
  }
  dropUntil(null);
}

// Cards and rows that a person may be about to press never leave or shrink, and new ones go below them.
function patchInPlace(list, fresh) {
  const wanted = new Map([...fresh.children].map((child) => [key(child), child]));
  for (const child of [...list.children]) {
    const update = wanted.get(key(child));
    wanted.delete(key(child));
    if (child.classList.contains("closed") && !update) continue;
    if (update?.classList.contains("closed") && !child.style.minHeight) child.style.minHeight = `${child.offsetHeight}px`;
    if (update) patch(child, update);
    else close(child);
  }
  list.append(...wanted.values());
}

function close(node) {
  node.classList.add("closed");
  for (const button of node.querySelectorAll("button")) button.disabled = true;
  node.querySelector(".badge")?.replaceWith(Object.assign(document.createElement("span"), { className: "badge plain", textContent: "no longer waiting" }));
}

// The form of a question that has closed stays for as long as it holds somebody's words.
function drop(node) {
  if (!hasTyping(node)) return node.remove();
  if (node.classList.contains("closed")) return;
  close(node);
  const notice = Object.assign(document.createElement("p"), { className: "alarming", role: "alert" });
  notice.textContent = "This was answered elsewhere, or has expired. Your text is kept here until you reload.";
  node.prepend(notice);
}

async function refresh() {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(30_000) });
  if (response.status === 401) return "Open the link that dalsegno ui printed when it last started, then reload.";
  if (response.status === 404) return "The run is no longer in the store.";
  if (!response.ok) return `The dashboard answers with HTTP ${response.status}.`;
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  document.title = page.title;
  patch(main, page.getElementById("main"));
  restoreDrafts();
  watchControls();
}

async function keepFresh() {
  let took = 0; // a page that is slow to make is asked for less often
  while (main.dataset.refresh) {
    await new Promise((wake) => setTimeout(wake, 1000 * main.dataset.refresh + 4 * Math.min(took, 5000)));
    const began = performance.now();
    const problem = await refresh().catch(() => "The dashboard can't be reached.");
    took = performance.now() - began;
    offline.hidden = !problem;
    offline.textContent = problem ? `This page is out of date. ${problem}` : "";
  }
}

keepFresh();
