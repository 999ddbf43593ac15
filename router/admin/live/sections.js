// Each function shows one section, from the gateway's answer and the reader's choices.

const STATES = { down: "red", stuck: "red", full: "amber", draining: "amber", starting: "blue", left: "grey", up: "green" };
const REASONS = { match: "green", pull: "green", spill: "amber", cold: "blue", overdue: "violet" };
const MISSES = { holder_busy: "holder busy", holder_down: "holder down", new: "new text" };
const EMPTY_LISTS = {
  recent: "No request has ended yet.",
  slow: "No request has ended yet.",
  misses: "No recent request missed more than half of its prompt.",
  failed: "No recent request failed.",
};

const byName = (one, other) => one.localeCompare(other, "en", { numeric: true });
const severity = (worker) => Object.keys(STATES).indexOf(worker.state);
const stateChip = ({ state }) => chip(state, STATES[state]);

function showSummary({ workers, gateways, policy, redis }) {
  const serving = workers.filter((worker) => !worker.problem).length;
  const parts = [
    `${serving} of ${plural(workers.length, "worker")} in service`,
    plural(gateways, "gateway"),
    `policy ${policy}`,
    `Redis ${redis}`,
  ];
  update(byId("summary"), [new Text(parts.join(" · "))]);
}

function showTrouble({ workers, left, problems, redis, held, waiting, now }) {
  const faults = [...problems];
  if (workers.every((worker) => worker.problem)) faults.push("No worker is in service, so requests get 503.");
  if (redis === "unavailable") faults.push("Redis is unavailable: this is one gateway's view.");
  const lines = faults.map((text) => element("li", { class: "fault", "data-key": text }, text));
  if (held || waiting) {
    const text = `Requests waiting: ${count(held)} at the gateway, ${count(waiting)} at workers.`;
    lines.push(element("li", { "data-key": "queues" }, element("b", {}, text)));
  }
  const unwell = [...workers, ...left.map((worker) => ({ ...worker, state: "left" }))]
    .filter((worker) => worker.state !== "up")
    .sort((one, other) => severity(one) - severity(other) || byName(one.name, other.name));
  for (const worker of unwell) {
    const since = `since ${clock(worker.since)} (${duration(Math.max(now - worker.since, 1))})`;
    const parts = [stateChip(worker), " ", element("b", {}, worker.name), ` ${since}: `, why(worker)];
    lines.push(element("li", { "data-key": worker.name }, ...parts));
  }
  update(byId("problems"), lines);
  byId("trouble").hidden = !lines.length;
}

function why({ state, problem, waiting, cache_use: use, ranks }) {
  if (state === "left") return "it was drained or is no longer listed, and gets no requests";
  const open = plural(ranks.reduce((total, rank) => total + rank.requests, 0), "open request");
  if (state === "draining") return `it gets no new requests, and has ${open}`;
  const cache = use ? `, and running ones use ${percent(use)} of its KV cache` : "";
  return problem ?? `it has ${open}, of which ${count(waiting)} wait${cache}`;
}

function showNextStep({ workers, decisions, totals }, { listing, id }) {
  const model = workers.flatMap((worker) => worker.models)[0] ?? "MODEL";
  const body = JSON.stringify({ model, messages: [{ role: "user", content: "Hello" }] });
  const quoted = `'${body.replaceAll("'", "\\u0027")}'`;
  const [words, command] = workers.length
    ? [
        "No request has come yet. Send one to the gateway's API port, with a key if it has tenants:",
        `curl ${location.origin}/v1/chat/completions -H 'content-type: application/json' -d ${quoted}`,
      ]
    : ["There are no workers. Start the gateway with some:", "prefixgate serve --worker http://HOST:PORT"];
  update(byId("next"), [element("p", {}, words), element("code", {}, command)]);
  const isNew = !totals.requests && !decisions.length && listing === "recent" && !id;
  byId("next").hidden = workers.length > 0 && !isNew;
}

function showTiles({ totals, history, held, waiting, slot }) {
  const over = (read, top) => chart(history.map((period) => read(period) ?? 0), top);
  const lately = history.slice(-2).reduce((sum, period) => sum + period.requests, 0) / (2 * slot);
  update(byId("tiles"), [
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
      "Waiting", "amber", count(held + waiting),
      `${count(held)} at the gateway, ${count(waiting)} at workers`,
      over((period) => period.held),
    ),
  ]);
}

function showRequests({ decisions }, { listing, id }) {
  const whenEmpty = id ? "No recent request has that id. One that still runs is not listed yet." : EMPTY_LISTS[listing];
  const cached = (record) =>
    record.cached_tokens === null ? `~${count(record.predicted_tokens)}` : count(record.cached_tokens);
  fillTable("decisions", decisions, (record) => record.id + record.time, whenEmpty, [
    { heading: "Id", cell: ({ id: name }) => element("button", { "data-id": name }, name) },
    { heading: "Ended", cell: (record) => clock(Date.parse(record.time) / 1000 + record.duration) },
    { heading: "Worker", cell: (record) => record.worker ?? "–" },
    { heading: "Reason", cell: reason },
    { heading: "Prompt", cell: (record) => count(record.prompt_tokens), figure: true },
    { heading: "Cached", cell: cached, figure: true },
    { heading: "The rest", cell: missed },
    { heading: "Attempts", cell: (record) => count(record.attempts), figure: true },
    { heading: "Held", cell: (record) => duration(record.held), figure: true },
    { heading: "TTFT", cell: (record) => duration(record.ttft), figure: true },
    { heading: "Duration", cell: (record) => duration(record.duration), figure: true },
  ]);
  const opened = decisions.filter((record) => id && (record.id === id || decisions.length === 1));
  update(byId("detail"), opened.map(detail));
}

function reason({ reason: name, outcome, error }) {
  const chosen = name ? [chip(name, REASONS[name] ?? "grey")] : [];
  return outcome === "ok" ? chosen : [...chosen, chip(error ?? outcome, error ? "red" : "grey")];
}

function missed({ miss, diverged_at: token }) {
  return miss === "diverged" ? `diverged at ${token.toLocaleString("en")}` : (MISSES[miss] ?? miss ?? "–");
}

function detail({ id, time, model, tenant, path, explanation, stages, duration: whole }) {
  let end = 0;
  const rows = stages.map(([name, seconds]) => {
    const from = share(end, whole) ?? 0;
    end += seconds;
    const parts = [name, duration(seconds), bar("violet", share(end, whole) ?? 0, from)];
    return element("tr", {}, ...parts.map((part) => element("td", {}, part)));
  });
  return element(
    "article", { "data-key": id + time },
    element("h3", {}, id, " ", small([path, model, tenant].filter(Boolean).join(" · "))),
    element("p", {}, explanation),
    element("table", { "aria-label": "Where its time went" }, ...rows),
  );
}

function showWorkers({ workers, by_worker: tallies }, { filter, sortedBy }) {
  const described = workers.map((worker) => {
    const sum = (name) => worker.ranks.reduce((total, rank) => total + rank[name], 0);
    const tally = Object.hasOwn(tallies, worker.name) ? tallies[worker.name] : { requests: 0 };
    const labels = Object.entries(worker.labels).map(([name, text]) => `${name}=${text}`);
    const filled = share(sum("held_tokens"), sum("cache_tokens"));
    return { ...worker, sum, tally, labels, filled, open: sum("requests") };
  });
  const busiest = Math.max(...described.map((row) => row.open), 8);
  const figure = (heading, read, cell = (row) => count(read(row))) =>
    ({ heading, cell, figure: true, order: (row) => -(read(row) ?? 0) });
  const columns = [
    { heading: "Worker", cell: (row) => element("b", {}, row.name), order: () => 0 },
    { heading: "State", cell: stateChip, order: severity },
    figure("Open", (row) => row.open, (row) => meter("blue", row.open / busiest, count(row.open))),
    figure("Waiting", (row) => row.waiting),
    figure("To prefill", (row) => row.sum("prefill_tokens")),
    figure("Cache filled", (row) => row.filled, (row) => meter("violet", row.filled)),
    figure("Cache size", (row) => row.sum("cache_tokens")),
    figure("Hit rate", (row) => hitRate(row.tally), ({ tally }) => meter("green", hitRate(tally), hitText(tally))),
    figure("Requests", (row) => row.tally.requests),
    { heading: "Models and labels", cell: (row) => small([...row.models, ...row.labels].join(" · ")) },
  ];
  const { order } = columns.find(({ heading }) => heading === sortedBy);
  const words = (row) => [row.name, row.state, ...row.models, ...row.labels].join(" ").toLowerCase();
  const rows = described
    .filter((row) => words(row).includes(filter.toLowerCase()))
    .sort((one, other) => order(one) - order(other) || byName(one.name, other.name));
  const whenEmpty = filter ? "No worker fits that filter." : "There are no workers.";
  fillTable("workers", rows, (row) => row.name, whenEmpty, columns, sortedBy);
}

// Workers that are set up alike have the same notes, so each note is listed once.
function showNotes({ workers }) {
  const pairs = workers.flatMap(({ name, lacks, notes }) =>
    [...lacks.map((flag) => `lacks ${flag}`), ...notes].map((note) => ({ name, note })),
  );
  const lines = [...Map.groupBy(pairs, ({ note }) => note)].map(([note, found]) => {
    const who = found.length > 3 ? plural(found.length, "worker") : found.map(({ name }) => name).join(", ");
    return element("li", { "data-key": note }, element("b", {}, who), `: ${note}`);
  });
  update(byId("notes"), lines);
}

function showBranches({ branches }) {
  const longest = Math.max(...branches.map((branch) => branch.end));
  const holders = ({ workers }) => (workers.length > 3 ? plural(workers.length, "worker") : workers.join(", "));
  fillTable("branches", branches, ({ name }) => name, "No two cached prompts share a prefix yet.", [
    { heading: "Branch", cell: (branch) => element("code", {}, branch.name) },
    { heading: "Tokens", cell: ({ start, end }) => `${count(start)}–${count(end)}`, figure: true },
    { heading: "Place in the prompt", cell: ({ start, end }) => bar("blue", end / longest, start / longest) },
    { heading: "Prompts", cell: (branch) => count(branch.prompts), figure: true },
    { heading: "Held by", cell: holders },
  ]);
}

const SECTIONS = [showSummary, showTrouble, showNextStep, showTiles, showRequests, showWorkers, showNotes, showBranches];
