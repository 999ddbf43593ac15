// Formatting, and the parts that sections are made of.
// Everything from the gateway enters the page as text nodes, never as markup.

const byId = (id) => document.getElementById(id);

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

const clock = (unixTime) => new Date(unixTime * 1000).toLocaleTimeString("en-GB");

function element(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

// Changes only what differs, so that a selection and the focus outlive each refresh.
function update(parent, children) {
  const keyOf = (node, place) => `${node.nodeName} ${node.dataset?.key ?? place}`;
  const wanted = new Map(children.map((node, place) => [keyOf(node, place), node]));
  const kept = new Map([...parent.childNodes].map((node, place) => [keyOf(node, place), node]));
  for (const [key, node] of kept) if (!wanted.has(key)) node.remove();
  [...wanted].forEach(([key, fresh], place) => {
    const node = kept.get(key) ?? fresh;
    if (node !== fresh) copyInto(node, fresh);
    const there = parent.childNodes[place] ?? null;
    if (node !== there) parent.insertBefore(node, there);
  });
}

function copyInto(node, fresh) {
  if (node.isEqualNode(fresh)) return;
  if (node.nodeType === Node.TEXT_NODE) {
    node.data = fresh.data;
    return;
  }
  for (const { name } of [...node.attributes]) {
    if (!fresh.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (name === "style") node.style.cssText = value; // The content policy forbids the attribute.
    else node.setAttribute(name, value);
  }
  update(node, [...fresh.childNodes]);
}

const small = (text) => element("small", {}, text);
const chip = (text, tone) => element("span", { class: `chip ${tone}` }, text);

function bar(tone, to, from = 0) {
  const fill = element("div");
  fill.style.marginLeft = `${from * 100}%`;
  fill.style.width = `${(Math.min(to, 1) - from) * 100}%`;
  return element("div", { class: `track ${tone}` }, fill);
}

function meter(tone, ratio, text = percent(ratio)) {
  return element("div", { class: "meter" }, element("span", {}, text), bar(tone, ratio ?? 0));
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
  return element("div", { class: `tile ${tone}` }, ...parts);
}

// A column has a `heading` and a `cell` for each row. It may be a `figure`, and have an `order`.
function fillTable(id, rows, keyOf, whenEmpty, columns, sortedBy) {
  const heading = ({ heading: name, figure, order }) => {
    const sort = name === sortedBy ? { "aria-sort": figure ? "descending" : "ascending" } : {};
    const label = order ? element("button", { "data-sort": name }, name) : name;
    return element("th", { scope: "col", class: figure ? "figure" : "", ...sort }, label);
  };
  const line = (row) => {
    const cells = columns.map(({ cell, figure }) =>
      element("td", { class: figure ? "figure" : "" }, ...[cell(row)].flat()),
    );
    return element("tr", { "data-key": keyOf(row) }, ...cells);
  };
  const head = element("thead", {}, element("tr", {}, ...columns.map(heading)));
  const body = element("tbody", {}, ...rows.map(line));
  update(byId(id), rows.length ? [head, body] : [element("caption", {}, small(whenEmpty))]);
}
