// Everything from the gateway enters the page as text nodes, never as markup.

const INTERVAL = 1000;
const TIMEOUT = 10000;
const REASONS = {
  match: ["green", "It went to a worker with the longest cached prefix."],
  spill: ["amber", "The worker with the longest prefix was too busy."],
  cold: ["blue", "No worker had any of it."],
  overdue: ["violet", "It had waited as long as it may."],
};

const byId = (id) => document.getElementById(id);
const main = document.querySelector("main");

// Formatting

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const count = (number) => compact.format(number);
const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const share = (part, whole) => (whole ? part / whole : null);
const percent = (ratio) => (ratio === null ? "–" : `${Math.round(ratio * 100)}%`);

// Where no worker reports its cached tokens, the gateway's prediction stands in, and is marked.
const hitRate = (sums) => sums.hit_rate ?? sums.predicted_hit_rate ?? null;
const isEstimate = (sums) => sums.hit_rate === null && sums.predicted_hit_rate !== null;
const hitText = (sums) => (isEstimate(sums) ? "~" : "") + percent(hitRate(sums));

function duration(seconds) {
  if (seconds === null) return "–";
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 120) return `${seconds.toFixed(1)} s`;
  return seconds < 7200 ? `${(seconds / 60).toFixed(1)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

// Parts

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

const small = (text) => element("small", {}, text);
const chip = (text, tone, title = "") => element("span", { className: `chip ${tone}`, title }, text);

function bar(tone, to, from = 0) {
  const fill = element("div");
  fill.style.marginLeft = `${from * 100}%`;
  fill.style.width = `${(Math.min(to, 1) - from) * 100}%`;
  return element("div", { className: `track ${tone}` }, fill);
}

function meter(tone, ratio, text = percent(ratio)) {
  return element("div", { className: "meter" }, element("span", {}, text), bar(tone, ratio ?? 0));
}

function chart(values, top = Math.max(...values) || 1) {
  const space = "http://www.w3.org/2000/svg";
  const [svg, path] = ["svg", "path"].map((tag) => document.createElementNS(space, tag));
  svg.setAttribute("viewBox", `0 0 ${values.length} 1`);
  svg.setAttribute("preserveAspectRatio", "none");
  svg.setAttribute("aria-hidden", "true");
  path.setAttribute("d", values.map((value, x) => `M${x} 1v${-value / top}h.75V1z`).join(""));
  svg.append(path);
  return svg;
}

function tile(title, tone, value, detail, history) {
  const parts = [element("h3", {}, title), element("strong", {}, value), small(detail), history];
  return element("div", { className: `tile ${tone}` }, ...parts);
}

// Each column is a heading, what to show of a row, and whether that is a figure.
function fillTable(id, rows, whenEmpty, columns) {
  const line = (tag, content) => {
    const cells = columns.map(([heading, read, isFigure]) =>
      element(tag, { className: isFigure ? "figure" : "" }, ...[content(heading, read)].flat()),
    );
    return element("tr", {}, ...cells);
  };
  const body = rows.map((row) => line("td", (_, read) => read(row)));
  const empty = element("caption", {}, small(whenEmpty));
  byId(id).replaceChildren(...(rows.length ? [line("th", (heading) => heading), ...body] : [empty]));
}

// Sections

function showTiles({ totals, history, held, slot }) {
  const over = (read, top) => chart(history.map((period) => read(period) ?? 0), top);
  const lately = history.slice(-2).reduce((sum, period) => sum + period.requests, 0) / (2 * slot);
  byId("tiles").replaceChildren(
    tile(
      "Requests a second", "blue", count(lately),
      `${count(totals.requests)} in five minutes, ${count(totals.failed)} failed`,
      over((period) => period.requests),
    ),
    tile(
      "Hit rate", "green", hitText(totals),
      isEstimate(totals)
        ? "predicted, as no worker reports it"
        : `${count(totals.cached)} of ${count(totals.prompt - totals.unreported)} prompt tokens`,
      over(hitRate, 1),
    ),
    tile(
      "Prefill time saved", "green", duration(totals.saved || null),
      "estimated from past prefills",
      over((period) => period.saved),
    ),
    tile(
      "Time to first token", "violet", duration(totals.ttft_p50),
      `median; ${duration(totals.ttft_p99)} at p99`,
      over((period) => period.ttft_p50),
    ),
    tile(
      "Queue", "amber", count(held),
      `held now; at most ${count(Math.max(totals.held, held))}`,
      over((period) => period.held),
    ),
  );
}

function showWorkers({ workers, by_worker: tallies }) {
  const rows = workers.map((worker) => {
    const sum = (name) => worker.ranks.reduce((total, rank) => total + rank[name], 0);
    const tally = Object.hasOwn(tallies, worker.name) ? tallies[worker.name] : { requests: 0 };
    return { ...worker, sum, tally };
  });
  rows.sort((one, other) => one.name.localeCompare(other.name, "en", { numeric: true }));
  const busiest = Math.max(...rows.map((row) => row.sum("requests")), 8);
  fillTable("workers", rows, "There are no workers.", [
    ["Worker", (row) => element("b", { title: row.models.join(", ") }, row.name)],
    ["State", state],
    ["Labels", (row) => Object.entries(row.labels).map(([name, text]) => chip(text, "grey", name))],
    ["Open requests", ({ sum }) => meter("blue", sum("requests") / busiest, count(sum("requests")))],
    ["To prefill", ({ sum }) => count(sum("prefill_tokens")), true],
    ["Cache filled", ({ sum }) => meter("violet", share(sum("held_tokens"), sum("cache_tokens")))],
    ["Cache size", ({ sum }) => count(sum("cache_tokens")), true],
    ["Hit rate", ({ tally }) => meter("green", hitRate(tally), hitText(tally))],
    ["Requests", ({ tally }) => count(tally.requests), true],
  ]);
}

function state({ problem, lacks, notes }) {
  if (problem === "draining") return chip("draining", "amber");
  if (problem) return [chip("down", "red"), " ", small(problem)];
  const remarks = [...lacks.map((flag) => `lacks ${flag}`), ...notes];
  const warning = chip(plural(remarks.length, "note"), "amber", remarks.join("\n"));
  return [chip("up", "green"), ...(remarks.length ? [warning] : [])];
}

function showBranches({ branches }) {
  const longest = Math.max(...branches.map((branch) => branch.end));
  fillTable("branches", branches, "No two cached prompts share a prefix yet.", [
    ["Branch", (branch) => element("code", {}, branch.name)],
    ["Tokens", ({ start, end }) => `${count(start)}–${count(end)}`, true],
    ["", ({ start, end }) => bar("blue", end / longest, start / longest)],
    ["Prompts", (branch) => count(branch.prompts), true],
    ["Copies", ({ workers }) => element("span", { title: workers.join("\n") }, workers.length), true],
  ]);
}

function showDecisions({ decisions }) {
  fillTable("decisions", decisions, "No request has ended yet.", [
    ["Ended", ended],
    ["Worker", (record) => element("span", { title: record.id }, record.worker ?? "–")],
    ["Reason", reason],
    ["Prompt", (record) => count(record.prompt_tokens), true],
    ["Best", (record) => count(record.best_tokens), true],
    ["Predicted", (record) => count(record.predicted_tokens), true],
    ["Cached", ({ cached_tokens: cached }) => (cached === null ? "–" : count(cached)), true],
    ["Held", (record) => duration(record.held), true],
    ["TTFT", (record) => duration(record.ttft), true],
  ]);
}

function ended({ time, duration }) {
  return new Date(Date.parse(time) + duration * 1000).toLocaleTimeString("en-GB");
}

function reason({ reason, outcome, error }) {
  const chosen = reason ? [chip(reason, ...(REASONS[reason] ?? ["grey"]))] : [];
  return outcome === "ok" ? chosen : [...chosen, chip(error ?? outcome, error ? "red" : "grey")];
}

function show(view) {
  const { workers, gateways, policy, redis } = view;
  const serving = workers.filter((worker) => !worker.problem).length;
  const problems = [...view.problems];
  if (!serving) problems.push("No worker is in service, so requests get 503.");
  if (redis === "unavailable") problems.push("Redis is unavailable: this is one gateway's view.");
  byId("problems").replaceChildren(...problems.map((text) => element("li", {}, text)));
  byId("summary").textContent = [
    `${serving} of ${plural(workers.length, "worker")} in service`,
    plural(gateways, "gateway"),
    `policy ${policy}`,
    `Redis ${redis}`,
  ].join(" · ");
  for (const section of [showTiles, showWorkers, showBranches, showDecisions]) section(view);
}

// Polling

let paused = false;

function setConnection(text, tone) {
  Object.assign(byId("connection"), { textContent: text, className: tone });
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

async function refresh() {
  const key = sessionStorage.getItem("key");
  // A header holds bytes, and the gateway compares a key's UTF-8.
  const bytes = String.fromCharCode(...new TextEncoder().encode(key ?? ""));
  const headers = key ? { Authorization: `Bearer ${bytes}` } : {};
  const response = await fetch("activity", { headers, signal: AbortSignal.timeout(TIMEOUT) });
  const answer = await response.json();
  if (response.status === 401 || response.status === 403) {
    askForKey(key || response.status === 403 ? answer.error.message : "");
  } else if (!paused) {
    show(answer);
    main.hidden = byId("pause").hidden = false;
    setConnection("live", "green");
  }
}

async function poll() {
  if (!paused && !document.hidden && byId("sign-in").hidden) {
    await refresh().catch(() => setConnection("no answer: trying again", "red"));
  }
  setTimeout(poll, INTERVAL);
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
  if (paused) setConnection("paused", "grey");
});

poll();
