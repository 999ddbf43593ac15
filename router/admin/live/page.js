// Polling, and the reader's choices.

const INTERVAL = 1000;
const TIMEOUT = 10000;

const main = document.querySelector("main");
const choices = { listing: "recent", id: "", filter: "", sortedBy: "Worker" };
let shown = null;
let paused = false;

function show(view = shown) {
  shown = view;
  for (const section of SECTIONS) section(view, choices);
}

function setConnection(text, tone) {
  update(byId("connection"), [new Text(text)]);
  byId("connection").className = tone;
  main.classList.toggle("stale", tone === "red");
}

function askForKey(refusal) {
  sessionStorage.removeItem("key");
  byId("refusal").textContent = refusal;
  byId("summary").textContent = "";
  byId("sign-in").hidden = false;
  main.hidden = byId("pause").hidden = true;
  setConnection("locked", "amber");
  byId("key").focus();
}

// While paused it still asks, so that a gateway that has gone is noticed.
async function refresh(evenIfPaused = false) {
  const key = sessionStorage.getItem("key");
  // A header holds bytes, and the gateway compares a key's UTF-8.
  const bytes = String.fromCharCode(...new TextEncoder().encode(key ?? ""));
  const headers = key ? { Authorization: `Bearer ${bytes}` } : {};
  const query = () => `activity?${new URLSearchParams({ show: choices.listing, id: choices.id })}`;
  const asked = query();
  try {
    const response = await fetch(asked, { headers, signal: AbortSignal.timeout(TIMEOUT) });
    const answer = await response.json();
    if (response.status === 401 || response.status === 403) {
      askForKey(key || response.status === 403 ? answer.error.message : "");
      return;
    }
    if (asked === query() && (evenIfPaused || !paused)) show(answer);
    main.hidden = byId("pause").hidden = false;
    setConnection(paused ? `paused at ${clock(shown.now)}` : "live", paused ? "grey" : "green");
  } catch {
    setConnection(`no answer${shown ? `: showing ${clock(shown.now)}` : ""}`, "red");
  }
}

async function poll() {
  if (!document.hidden && byId("sign-in").hidden) await refresh();
  setTimeout(poll, INTERVAL);
}

function choose(changes) {
  Object.assign(choices, changes);
  if (byId("id").value.trim() !== choices.id) byId("id").value = choices.id;
  refresh(true);
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", byId("key").value.trim());
  byId("key").value = "";
  byId("sign-in").hidden = true;
});

byId("pause").addEventListener("click", () => {
  paused = !paused;
  byId("pause").textContent = paused ? "Resume" : "Pause";
  refresh();
});

byId("listing").addEventListener("change", ({ target }) => choose({ listing: target.value, id: "" }));
byId("id").addEventListener("input", ({ target }) => choose({ id: target.value.trim() }));
byId("decisions").addEventListener("click", ({ target }) => {
  if (target.dataset.id) choose({ id: choices.id === target.dataset.id ? "" : target.dataset.id });
});
byId("filter").addEventListener("input", ({ target }) => {
  choices.filter = target.value.trim();
  show();
});
byId("workers").addEventListener("click", ({ target }) => {
  choices.sortedBy = target.dataset.sort ?? choices.sortedBy;
  show();
});

poll();
