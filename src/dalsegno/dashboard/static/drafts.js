// Keeps what a person types on a card in this browser, so that it outlives a refusal, a tab and a restart.

const PREFIX = "draft ";
const KEPT_FOR = 7 * 86_400_000; // milliseconds
const FIELDS = "textarea, select, input:not([type=hidden], [name=by])";

const restored = new WeakSet();
const stored = (key) => JSON.parse(localStorage.getItem(key)) ?? { texts: {} };
const initial = (field) => field.defaultValue ?? field.querySelector("option[selected]")?.value ?? "";
const isTypedIn = (field) => field.value !== initial(field) || "typed" in field.dataset;

export const hasTyping = (node) => node.matches?.("[data-draft]") && [...node.querySelectorAll(FIELDS)].some(isTypedIn);

export function restoreDrafts() {
  for (const field of document.querySelectorAll("input[name=by]")) field.value ||= localStorage.getItem("name") ?? "";
  for (const { dataset } of document.querySelectorAll("[data-forget]")) localStorage.removeItem(PREFIX + dataset.forget);
  for (const form of document.querySelectorAll("form[data-draft]")) {
    if (restored.has(form)) continue;
    restored.add(form);
    const { texts } = stored(PREFIX + form.dataset.draft);
    for (const field of form.querySelectorAll(FIELDS)) {
      if ("typed" in field.dataset) continue; // the server has sent back something newer
      field.value = texts[field.name] ?? field.value;
      if (isTypedIn(field)) field.closest("details").open = true;
    }
  }
}

addEventListener("input", ({ target: field }) => {
  if (field.name === "by") {
    localStorage.setItem("name", field.value);
    for (const other of document.querySelectorAll("[name=by]")) if (other !== field) other.value = field.value;
  } else if (field.form?.dataset.draft && initial(field) !== "[redacted]") {
    const key = PREFIX + field.form.dataset.draft;
    const texts = { ...stored(key).texts, [field.name]: field.value };
    localStorage.setItem(key, JSON.stringify({ texts, at: Date.now() }));
  }
});

for (const key of Object.keys(localStorage)) {
  if (key.startsWith(PREFIX) && Date.now() - stored(key).at > KEPT_FOR) localStorage.removeItem(key);
}
restoreDrafts();
