"use strict";
const $ = (id) => document.getElementById(id);
const VERDICT_KEYS = { i: "incident", c: "clean", u: "unsure" };
const RENEW_CLAIM_MS = 45000;
const tab = (sessionStorage.tab ??= crypto.randomUUID());
const drafts = new Map();
const draftMarks = new Map();
let marked = null;
let state = { position: null, episode: null, counts: {} };
let busy = false;

async function post(path, body) {
  const reviewer = $("reviewer").value.trim() || $("reviewer").defaultValue;
  const response = await fetch(path + location.search, {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ reviewer, tab, ...body }),
  }).catch(() => {
    throw new Error("The server did not answer, so that was not confirmed. Run probe-monitor review again, and open its new link.");
  });
  if (!response.ok) throw new Error("That was not saved. " + (await response.text()));
  return response.json();
}

// Keys are ignored while an answer is awaited, so that no verdict lands on an item that nobody has seen.
async function act(path, body) {
  if (busy) return;
  document.body.ariaBusy = busy = true;
  try {
    const next = await post(path, body);
    if (path === "/verdict") for (const each of [drafts, draftMarks]) each.delete(state.episode);
    show(next);
  } catch (error) {
    $("status").textContent = "";
    warn(error.message);
  } finally {
    document.body.ariaBusy = busy = false;
  }
}

function warn(text) {
  $("notice").textContent = text;
  $("notice").hidden = !text;
}

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function total() {
  return Object.values(state.counts).reduce((sum, count) => sum + count, 0);
}

function show(next) {
  state = next;
  $("item").innerHTML = state.html; // Rendered by the server, which escapes all text.
  $("note").value = drafts.get(state.episode) ?? state.note;
  showMark(draftMarks.has(state.episode) ? draftMarks.get(state.episode) : state.step);
  for (const button of markButtons()) button.onclick = () => mark(stepOf(button) === marked ? null : stepOf(button));
  for (const hint of document.querySelectorAll('.legend, [data-key="f"]')) hint.hidden = !document.querySelector(".riskiest");
  $("status").textContent = state.status;
  warn(state.notice);
  for (const [key, verdict] of Object.entries(VERDICT_KEYS)) {
    const button = document.querySelector(`[data-key="${key}"]`);
    button.disabled = state.episode === null;
    button.ariaPressed = state.verdict === verdict;
  }
  showQueue(state);
  $("reading").scrollTop = 0;
  // Taking the focus from a note in mid-word would turn its next letters into verdicts.
  if (!document.activeElement.matches("input, textarea")) $("reading").focus();
  if (document.querySelector(".riskiest.flagged")) jump("nearest");
}

function showQueue({ counts, list }) {
  const open = counts.pending + counts.failed;
  for (const part of $("bar").children) part.style.flexGrow = counts[part.className] ?? open;
  $("progress").textContent = `${(total() - open).toLocaleString()} of ${total().toLocaleString()} reviewed`;
  $("list").replaceChildren(
    ...list.map(({ position, verdict, id }) =>
      element(
        "button",
        { title: id ? `${id}: ${verdict ?? "waiting"}` : "Chosen when you reach it", ariaCurrent: position === state.position, tabIndex: -1, onclick: () => act("/open", { position }) },
        element("i", { className: verdict ?? "open" }),
        element("b", {}, position + 1),
        element("span", {}, id),
      ),
    ),
  );
  $("list").querySelector('[aria-current="true"]')?.scrollIntoView({ block: "nearest" });
}

function jump(block) {
  const turn = document.querySelector(".riskiest");
  turn?.scrollIntoView({ block });
  turn?.querySelector(".flag")?.scrollIntoView({ block });
}

const markButtons = () => [...document.querySelectorAll(".mark-turn")];
const stepOf = (button) => Number(button.dataset.step);

function showMark(step) {
  marked = step;
  for (const button of markButtons()) {
    button.ariaPressed = stepOf(button) === step;
    button.closest(".message").classList.toggle("marked", stepOf(button) === step);
  }
  $("mark").textContent = step === null ? "mark a turn" : `turn ${step + 1} is marked`;
  $("mark").parentElement.hidden = !markButtons().length;
}

function mark(step) {
  if (busy) return;
  draftMarks.set(state.episode, step);
  showMark(step);
}

// The first press marks the first turn in view. Going past either end leaves no mark.
function moveMark(by) {
  const buttons = markButtons();
  const top = Math.max($("reading").getBoundingClientRect().top, document.querySelector(".heading")?.getBoundingClientRect().bottom ?? 0);
  const inView = buttons.find((button) => button.closest(".message").getBoundingClientRect().bottom > top) ?? buttons.at(-1);
  const next = marked === null ? inView : buttons[buttons.findIndex((button) => stepOf(button) === marked) + by];
  mark(next ? stepOf(next) : null);
  next?.closest(".message").scrollIntoView({ block: "nearest" });
}

function step(by) {
  const position = (state.position ?? (by > 0 ? -1 : total())) + by;
  if (position >= 0 && position < total()) act("/open", { position });
}

const ACTIONS = {
  z: () => act("/undo", { position: state.position }),
  f: () => jump("center"),
  m: (event) => moveMark(event.shiftKey ? -1 : 1),
  n: () => $("note").focus(),
  j: () => step(1),
  k: () => step(-1),
  arrowright: () => step(1),
  arrowleft: () => step(-1),
};
for (const [key, verdict] of Object.entries(VERDICT_KEYS)) {
  ACTIONS[key] = () => {
    if (state.episode !== null) act("/verdict", { episode: state.episode, seen: state.seen, verdict, step: marked, note: $("note").value });
  };
}

document.addEventListener("keydown", (event) => {
  if (event.target.matches("input, textarea")) {
    if (!event.isComposing && (event.key === "Escape" || (event.key === "Enter" && !event.shiftKey))) {
      event.preventDefault();
      $("reading").focus();
    }
    return;
  }
  const action = ACTIONS[event.key.toLowerCase()];
  if (action && !(event.repeat || event.ctrlKey || event.metaKey || event.altKey)) {
    event.preventDefault();
    action(event);
  }
});
for (const button of document.querySelectorAll("[data-key]")) button.onclick = ACTIONS[button.dataset.key];
$("note").oninput = () => drafts.set(state.episode, $("note").value);
$("reviewer").value = sessionStorage.reviewer ?? $("reviewer").value;
$("reviewer").oninput = () => (sessionStorage.reviewer = $("reviewer").value);

setInterval(() => {
  if (!busy && state.position !== null) post("/open", { position: state.position }).then(showQueue, () => {});
}, RENEW_CLAIM_MS);
act("/open", {});
