// A control that has just appeared or moved takes no click and no key: those were meant for what was there before.

const PAUSE = 1000; // milliseconds
const CONTROLS = "[data-guarded] button:not([hidden]), [data-guarded] a.row";

const places = new WeakMap(); // where each control is, since when, and whether it came under a resting pointer
let pointer = JSON.parse(sessionStorage.getItem("pointer")); // where the pointer was on the previous page
let movedAt = -1;
let isSent = false;

const isUnderPointer = ({ left, right, top, bottom }) =>
  pointer !== null && pointer.x >= left && pointer.x <= right && pointer.y >= top && pointer.y <= bottom;

// Scrolling changes only the place in the window, and the browser's scroll anchoring only the one in the page.
function hasMoved(place, now) {
  const differs = (name) => Math.abs(place[name] - now[name]) > 2;
  return differs("left") || (differs("top") && (differs("inPage") || differs("pageHeight")));
}

function watch(control, isFirstLook) {
  if (document.hidden || !control.checkVisibility()) {
    places.delete(control);
    return control.setAttribute("aria-disabled", true);
  }
  const box = control.getBoundingClientRect();
  const now = { left: box.left, top: box.top, inPage: box.top + scrollY, pageHeight: document.body.offsetHeight };
  const known = places.get(control);
  const isExempt = isFirstLook && control.closest("[data-guarded=later]");
  const place = known && !hasMoved(known, now) ? known : { since: isExempt ? -PAUSE : performance.now() };
  const isNew = performance.now() - place.since < PAUSE;
  place.isHeld = isUnderPointer(box) && (place.isHeld || (isNew && movedAt <= place.since));
  places.set(control, Object.assign(place, now));
  control.setAttribute("aria-disabled", isNew || isSent);
}

export function watchControls(isFirstLook = false) {
  for (const control of document.querySelectorAll(CONTROLS)) watch(control, isFirstLook);
}

function startOver() {
  for (const control of document.querySelectorAll(CONTROLS)) places.delete(control);
  watchControls();
}

const hint = Object.assign(document.createElement("p"), { className: "hint", role: "status", hidden: true });
let hintTimer;

function say(text) {
  Object.assign(hint, { textContent: text, hidden: false });
  clearTimeout(hintTimer);
  hintTimer = setTimeout(() => (hint.hidden = true), 5000);
}

function screenClick(event) {
  const control = event.target.closest(CONTROLS);
  if (!control) return;
  watch(control);
  const place = places.get(control);
  const isHeld = place?.isHeld && event.detail > 0; // a key press has no `detail`
  if (control.ariaDisabled === "false" && !isHeld) return;
  event.preventDefault();
  if (isSent || !place) return;
  place.since = performance.now(); // so that clicking on and on never gets through
  const mustMove = isHeld && pointer.type === "mouse";
  if (!mustMove) pointer = null; // a finger can't move away
  place.isHeld = mustMove;
  say(`Nothing was sent: this has only just appeared. Read it, then ${mustMove ? "move off the button and " : ""}press again.`);
}

document.body.append(hint);
addEventListener("click", screenClick, true);
addEventListener("pointermove", ({ clientX: x, clientY: y, pointerType: type }) => {
  if (type !== "mouse" || (pointer?.x === x && pointer?.y === y)) return;
  watchControls(); // first with the old position, for what has appeared since the last look
  [pointer, movedAt] = [{ x, y, type }, performance.now()];
  watchControls();
});
addEventListener("pointerup", ({ clientX: x, clientY: y, pointerType: type }) => (pointer = { x, y, type }));
addEventListener("keydown", (event) => event.repeat && event.target.matches(CONTROLS) && event.key !== "Tab" && event.preventDefault());
addEventListener("submit", ({ target }) => {
  if (!target.closest("[data-guarded]")) return;
  isSent = true;
  setTimeout(() => (isSent = false), 10_000); // the person may have stopped the page from loading
});
addEventListener("pagehide", () => sessionStorage.setItem("pointer", JSON.stringify(pointer)));
addEventListener("pageshow", ({ persisted }) => {
  if (!persisted) return;
  [isSent, pointer] = [false, JSON.parse(sessionStorage.getItem("pointer"))];
  startOver();
});
document.addEventListener("visibilitychange", startOver);
watchControls(true);
setInterval(watchControls, 100);
