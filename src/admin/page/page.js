// Polls and renders /status. Text enters the page only as text nodes, so a name can never become markup.

const REFRESH_MS = 1000;
const CALLER_COLOURS = ["#3d7fe0", "#f0a030", "#22a884", "#d46aa8", "#8a6fdf", "#e0603d", "#4fb8d8"];
const [OTHERS_COLOUR, EXTERNAL_COLOUR] = ["#b09a78", "#8b93a1"];
// In the order of the progress bar's segments. Each is also a class in page.css.
const OUTBOX_STATES = ["sent", "rejected", "unknown", "expired", "cancelled", "queued"];
const ALWAYS_LISTED_STATES = ["sent", "rejected", "queued"];
const STATES = { ok: "Running", queueing: "Queueing", paused: "Paused", outage: "Waspy is down" };

/** An element such as "p" or "span.tag.ok". */
function createElement(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  element.append(...children.flat());
  return element;
}

function createSvgElement(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  Object.entries(attributes).forEach(([name, value]) => element.setAttribute(name, value));
  element.append(...children);
  return element;
}

function applyStyle(element, style) {
  Object.assign(element.style, style);
  return element;
}

const formatNumber = (value) => value.toLocaleString("en");
const sum = (values) => values.reduce((total, value) => total + value, 0);
const sumValues = (counts) => sum(Object.values(counts));

function formatDuration(ms) {
  if (ms === null) return "–";
  const seconds = Math.floor(ms / 1000);
  if (seconds === 0) return `${Math.round(ms)} ms`;
  if (seconds < 120) return `${seconds} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  return `${Math.floor(seconds / 3600)} h ${Math.floor((seconds % 3600) / 60)} min`;
}

/** Like "Fri 15 Jan 18:10 CET". */
function formatTime(time, timeZone) {
  const format = { weekday: "short", day: "numeric", month: "short", hour: "2-digit", minute: "2-digit", timeZoneName: "short" };
  try {
    return new Date(time).toLocaleString("en-GB", { ...format, timeZone: timeZone ?? undefined }).replaceAll(",", "");
  } catch {
    // The browser's database lacks the zone.
    return formatTime(time, "UTC");
  }
}

function renderTable(headings, rows) {
  const row = (tag, cells) => createElement("tr", cells.map((cell) => createElement(tag, typeof cell === "number" ? formatNumber(cell) : cell)));
  return createElement("table", createElement("thead", row("th", headings)), createElement("tbody", rows.map((cells) => row("td", cells))));
}

/** The callers with the highest usage get a colour each, in name order so that colours are stable. */
function assignColours(callers) {
  const heaviest = callers.toSorted((a, b) => sum(b.history) - sum(a.history)).slice(0, CALLER_COLOURS.length);
  const palette = [...CALLER_COLOURS];
  return callers.map((caller) => ({ ...caller, colour: heaviest.includes(caller) ? palette.shift() : OTHERS_COLOUR }));
}

/** Stacks the histories under a line at the limit. */
function renderChart(layers, limit, stepMs) {
  layers = layers.filter((layer) => layer.history.length > 0);
  if (layers.length === 0) return createElement("p.muted", "No recent usage.");
  let baseline = layers[0].history.map(() => 0);
  const toPoints = (values) => values.map((value, x) => `${x},${-value}`);
  const areas = layers.map(({ name, colour, history }) => {
    const top = baseline.map((value, x) => value + history[x]);
    const points = [...toPoints(top), ...toPoints(baseline).reverse()].join(" ");
    baseline = top;
    return createSvgElement("polygon", { points, color: colour }, createSvgElement("title", {}, name));
  });
  const height = Math.max(limit, ...baseline);
  const frame = { viewBox: `0 ${-height} ${baseline.length - 1} ${height}`, preserveAspectRatio: "none" };
  const limitLine = applyStyle(createElement("div.limit.muted", `limit ${formatNumber(limit)}`), { bottom: `${(100 * limit) / height}%` });
  return [
    createElement("div.chart", createSvgElement("svg", { ...frame, role: "img", "aria-label": "Quota use over time" }, ...areas), limitLine),
    createElement("div.axis", createElement("span", `${formatDuration(baseline.length * stepMs)} ago`), createElement("span", "now")),
  ];
}

function renderGauges(account, stored) {
  // The queue contains only a prefetched part of the outbox's backlog.
  const drainTimeMs = Math.max(account.through_in_ms, ...stored.map((row) => row.through_in_ms));
  const renderGauge = (name, value) => createElement("div", createElement("dt", name), createElement("dd", value));
  return createElement(
    "dl",
    renderGauge("Tokens free", `${formatNumber(account.tokens_free)} of ${formatNumber(account.limit)}`),
    renderGauge("Waiting", formatNumber(account.waiting)),
    stored.length > 0 ? renderGauge("In the outbox", formatNumber(sum(stored.map((row) => row.requests.queued)))) : [],
    renderGauge("Drain time", drainTimeMs === 0 || stored.some((row) => row.blocked.length > 0 || row.stalled) || account.state === "outage" ? "–" : formatDuration(drainTimeMs)),
    renderGauge("429s from Waspy", formatNumber(account.rate_limited)),
  );
}

function renderCallers(account, callers) {
  const label = (name, color) => [applyStyle(createElement("span.swatch"), { color }), name];
  const rows = callers.map(({ name, colour, used, requests, failed }) => [label(name, colour), used, sumValues(requests), failed]);
  if (account.outsiders_history.length > 0) rows.push([label("external usage", EXTERNAL_COLOUR), account.outsiders, "–", "–"]);
  if (account.redis_up) rows.push([label("other replicas", "transparent"), account.held_by_replicas, "–", "–"]);
  const totals = ["attempts", "retries", "probes"].map((name) => `${name} ${formatNumber(account[name])}`).join(", ");
  return createElement(
    "div",
    createElement("h3", "Callers"),
    renderTable(["Name", `Last ${formatDuration(account.window_ms)}`, "Requests", "Failed"], rows.sort((a, b) => b[1] - a[1])),
    createElement("p.muted", `Total: ${totals}.`),
  );
}

function renderQueueTimes({ ranks: priorityClasses }) {
  const row = (priority) => [priority.name, priority.waiting, ...[priority.median_wait_ms, priority.p95_wait_ms, priority.longest_wait_ms].map(formatDuration)];
  return createElement(
    "div",
    createElement("h3", "Queue time"),
    renderTable(["Priority", "Waiting", "Median", "p95", "Max"], priorityClasses.map(row)),
    createElement("p.muted", "Of each priority class's latest requests, including those that timed out or are still queued."),
  );
}

function renderTemplates({ templates }) {
  if (templates.length === 0) return [];
  const row = ({ name, requests, failed, rank, wait_ms }) => [name, sumValues(requests), failed, rank ?? "–", formatDuration(wait_ms)];
  return [createElement("h3", "Templates"), renderTable(["Name", "Requests", "Failed", "Priority", "Latest wait"], templates.map(row))];
}

function renderRoutes({ routes, window_ms }) {
  if (routes.length === 0) return [];
  const rows = routes.map(({ method, route, used, coalesced, cached }) => [`${method} ${route}`, used, coalesced, cached]);
  const suggestions = routes.filter((row) => row.suggested_cache).map((row) => createElement("p.muted", "Polled often. Add under cache: ", createElement("code", row.suggested_cache)));
  return [createElement("h3", "Routes"), renderTable(["Route", `Last ${formatDuration(window_ms)}`, "Coalesced", "Cached"], rows), ...suggestions];
}

/** The legend gives each segment's count as text, so no information depends on colour. */
function renderProgress(requests) {
  const total = sumValues(requests);
  const states = OUTBOX_STATES.filter((state) => requests[state] > 0 || ALWAYS_LISTED_STATES.includes(state));
  const renderSegment = (state) => applyStyle(createElement(`span.state.${state}`), { flexGrow: requests[state] });
  const bar = Object.assign(createElement("div.bar", states.filter((state) => requests[state] > 0).map(renderSegment)), {
    role: "progressbar",
    ariaLabel: "Stored requests that have ended",
    ariaValueMax: total,
    ariaValueNow: total - requests.queued,
    ariaValueText: `${formatNumber(total - requests.queued)} of ${formatNumber(total)}`,
  });
  const renderLegendEntry = (state) => createElement("span", createElement(`span.swatch.state.${state}`), `${formatNumber(requests[state])} ${state}`);
  return [bar, createElement("p.legend", states.map(renderLegendEntry))];
}

function renderRejections(rejections) {
  if (rejections.length === 0) return [];
  const renderRejection = ({ code, count }) => createElement("span", createElement("b", formatNumber(count)), " ", code || "no code");
  return createElement("p.legend.rejections", createElement("span.muted", "Rejections by code"), rejections.map(renderRejection));
}

/** `describe_completion` has the same wording. Without a send window, times are in the browser's zone. */
function formatCompletion({ requests, paused, blocked, through_in_ms, completes_at, window_opens_at, time_zone, stalled, will_expire }) {
  if (blocked.length > 0) return `blocked by ${blocked[0].status} ${blocked[0].code}`;
  if (paused) return completes_at ? "partly paused" : "paused";
  if (requests.queued === 0) return "done";
  const clauses = [
    window_opens_at && `send window closed until ${formatTime(window_opens_at, time_zone)}`,
    stalled && "stalled",
    completes_at && `done in ${formatDuration(through_in_ms)}, on ${formatTime(completes_at, time_zone)}`,
    will_expire && "some will expire first",
  ];
  return clauses.filter(Boolean).join("; ");
}

function renderOutbox(stored) {
  if (stored.length === 0) return [];
  const renderRow = (row) =>
    createElement(
      "li",
      row.template === null ? createElement("i", "no template") : createElement("b", row.template),
      createElement("span.completion", formatCompletion(row)),
      renderProgress(row.requests),
      renderRejections(row.rejections),
    );
  return [createElement("h3", "Outbox"), createElement("ul.outbox", stored.map(renderRow))];
}

/** While requests are being lost, only an outage is shown as the state. */
function renderHeader({ name, state, losses, summary }, outbox, isBlocked) {
  const isLosing = losses.length > 0;
  const tags = [createElement(`span.tag.${state}`, STATES[state])].filter(() => !(isLosing || isBlocked) || state === "outage");
  if (outbox?.problem) tags.unshift(createElement("span.tag.alert", "Store is failing"));
  if (isLosing) tags.unshift(createElement("span.tag.alert", "Losing requests"));
  if (isBlocked) tags.unshift(createElement("span.tag.alert", "Waspy rejects stored requests"));
  const [first, ...rest] = summary;
  return [createElement("header", createElement("h2", name), tags), createElement(isLosing || isBlocked || outbox?.problem ? "p.lead.alert" : "p.lead", first), createElement("p.summary", rest.join(" "))];
}

function renderFailure({ time, request_id, caller, method, route, template, status, result, cause, count }) {
  return createElement(
    "li",
    createElement("span.muted", new Date(time).toLocaleString([], { dateStyle: "short", timeStyle: "medium" })),
    createElement(`span.tag.${result}`, `${status ?? ""} ${result}`),
    createElement("b", caller),
    createElement("span", `${method} ${route}`),
    template ? createElement("span", template) : [],
    count > 1 ? createElement("span.muted", `latest of ${formatNumber(count)}`) : [],
    createElement("code", request_id),
    cause ? createElement("p.muted", cause) : [],
  );
}

function renderAccount(account, { outbox, history_step_ms: stepMs }) {
  const stored = outbox?.templates.filter((row) => row.account === account.name) ?? [];
  const isBlocked = stored.some((row) => row.blocked.length > 0);
  const callers = assignColours(account.callers);
  const externalUsage = { name: "external usage", colour: EXTERNAL_COLOUR, history: account.outsiders_history };
  return createElement(
    "section",
    renderHeader(account, outbox, isBlocked),
    renderGauges(account, stored),
    account.tokens_note ? createElement("p.muted.note", account.tokens_note) : [],
    renderOutbox(stored),
    createElement("h3", `Quota use, over a sliding ${formatDuration(account.window_ms)}`),
    renderChart([externalUsage, ...callers], account.limit, stepMs),
    createElement("div.tables", renderCallers(account, callers), renderQueueTimes(account)),
    renderTemplates(account),
    renderRoutes(account),
    createElement("h3", "Recent failures"),
    account.recent_failures.length > 0 ? createElement("ul", account.recent_failures.map(renderFailure)) : createElement("p.muted", "None."),
  );
}

const [main, about, notice] = ["main", "#about", "#notice"].map((selector) => document.querySelector(selector));

/** Returns the text of the notice, which may be empty. */
async function refreshPage() {
  // Rendering would clear the selection, such as a request id that is being copied.
  if (!getSelection().isCollapsed) return "Not refreshing while text is selected.";
  const request = fetch("status", { signal: AbortSignal.timeout(5000) });
  const status = await request.then((response) => (response.ok ? response.json() : null)).catch(() => null);
  main.classList.toggle("stale", !status);
  if (!status) return "The proxy does not answer. These figures are old.";
  about.textContent = `${status.version}, up ${formatDuration(status.uptime_ms)}`;
  main.replaceChildren(...status.accounts.map((account) => renderAccount(account, status)));
  return status.ready ? "" : "The proxy is shutting down.";
}

for (;;) {
  const text = await refreshPage();
  if (notice.textContent !== text) notice.textContent = text;
  await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
}
