// Draws the charts and fills the listings. Text from a run only ever goes into textContent.
"use strict";

const PAGE_ROWS = 15;
const WHOLE = { maximumFractionDigits: 0 };
const AXIS = { gridcolor: "#e9edf1", zeroline: false, automargin: true, title: { standoff: 8 } };
const LOOK = {
  font: { family: "system-ui, sans-serif", size: 12, color: "#3d4856" },
  margin: { t: 24, r: 12, b: 40, l: 48 },
  legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" },
  hoverlabel: { namelength: -1 },
  xaxis: AXIS,
  yaxis: AXIS,
};
const CONFIG = {
  displaylogo: false,
  responsive: true,
  modeBarButtons: [["toImage", "zoom2d", "pan2d", "resetScale2d"]], // none that uploads
  toImageButtonOptions: { format: "svg" },
};

const digits = (value) =>
  value.toLocaleString("en", value < 100 ? { maximumSignificantDigits: 3 } : WHOLE);

function withPrefix(value, unit) {
  const power = Math.max(0, Math.min(4, Math.floor(Math.log10(value / 0.9995) / 3)));
  return `${digits(value / 1000 ** power)} ${["", "k", "M", "G", "T"][power]}${unit}`;
}

const FORMATS = {
  text: (value) => value,
  id: String,
  count: (value) => value.toLocaleString("en"),
  seconds: (value) => (value < 0.9995 ? `${digits(value * 1000)} ms` : `${digits(value)} s`),
  bytes: (value) => withPrefix(value, "B"),
  rate: (value) => withPrefix(value, "bit/s"),
  share: (value) => `${Math.round(value * 100)}%`,
};

function add(parent, tag, text = "") {
  const element = parent.appendChild(document.createElement(tag));
  element.textContent = text;
  return element;
}

function fillListing(root, { headings, units, columns, sortedBy }) {
  const [search, status, body] = ["input", "output", "tbody"].map((s) => root.querySelector(s));
  const [previous, next] = root.querySelectorAll("[data-step]");
  const order = Array.from(columns[0].keys());
  const searched = columns.filter((_, column) => ["id", "text"].includes(units[column]));
  const collator = new Intl.Collator("en", { numeric: true });
  let [found, first] = [order, 0];

  function show() {
    body.replaceChildren();
    for (const row of found.slice(first, first + PAGE_ROWS)) {
      const line = add(body, "tr");
      columns.forEach((values, column) => {
        const text = values[row] === null ? "\u2013" : FORMATS[units[column]](values[row]);
        add(line, "td", text).classList.toggle("prose", units[column] === "text");
      });
    }
    const [from, to, all] = [first + 1, first + body.rows.length, found.length].map(FORMATS.count);
    status.textContent = found.length ? `${from} to ${to} of ${all}` : "Nothing found";
    previous.disabled = first === 0;
    next.disabled = first + PAGE_ROWS >= found.length;
  }

  function filter() {
    const wanted = search.value.trim().toLowerCase();
    const matches = (row) => searched.some((v) => `${v[row] ?? ""}`.toLowerCase().includes(wanted));
    [found, first] = [wanted ? order.filter(matches) : order, 0];
    show();
  }

  function sort(column) {
    const [values, isText] = [columns[column], units[column] === "text"];
    const before = heads[column].ariaSort;
    const sign = (before ? before === "descending" : searched.includes(values)) ? 1 : -1;
    const compare = isText ? collator.compare : (a, b) => a - b;
    const unknownLast = (a, b) => (values[a] === null) - (values[b] === null);
    order.sort((a, b) => unknownLast(a, b) || sign * compare(values[a], values[b]) || a - b);
    heads.forEach((head) => head.removeAttribute("aria-sort"));
    heads[column].ariaSort = sign > 0 ? "ascending" : "descending";
    filter();
  }

  const heads = headings.map((heading, column) => {
    const head = add(root.querySelector("thead tr"), "th");
    head.classList.toggle("prose", units[column] === "text");
    add(head, "button", heading).addEventListener("click", () => sort(column));
    return head;
  });
  for (const button of [previous, next]) {
    button.addEventListener("click", () => {
      first += PAGE_ROWS * Number(button.dataset.step);
      show();
    });
  }
  search.addEventListener("input", filter);
  root.querySelector(".controls").hidden = order.length <= PAGE_ROWS;
  if (sortedBy === null) show();
  else sort(sortedBy);
}

// One at a time, so that the top of the page can be read while the rest is drawn.
async function drawAllThatIsUnfolded() {
  for (const script of document.querySelectorAll('script[type="application/json"]')) {
    if (!script.isConnected || script.closest("details:not([open])")) continue;
    const [root, data] = [script.parentElement, JSON.parse(script.textContent)];
    script.remove();
    if (root.classList.contains("listing")) fillListing(root, data);
    else await Plotly.newPlot(root, data[0], { ...data[1], template: { layout: LOOK } }, CONFIG);
    root.classList.add("drawn");
    await new Promise((resolve) => setTimeout(resolve));
  }
}

document.addEventListener("toggle", drawAllThatIsUnfolded, true);
drawAllThatIsUnfolded();
