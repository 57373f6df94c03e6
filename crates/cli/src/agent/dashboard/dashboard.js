// @ts-check
// Polls the agent's API and renders the dashboard. Data is inserted only as text nodes, and the
// Content Security Policy forbids parsing strings as HTML.

/**
 * @typedef {{queue: string, target: string}} QueueId
 * @typedef {QueueId & {accepted: number, waiting: number, forwarded: number, parked: number, damaged: number,
 *   oldest_age_seconds: number | null, last_error: string | null}} SpoolReport
 * @typedef {{error?: string, ready?: number, dead?: number, consumers?: number | null, partial?: boolean}} BrokerStatus
 * @typedef {{inbound: number, outbound: number}} RateSample Messages per second into and out of a spool.
 * @typedef {QueueId & {spool?: SpoolReport, brokerStatus?: BrokerStatus, blockedReason?: string | null,
 *   sampledAtMs?: number, samples: RateSample[]}} QueueState
 * @typedef {{addresses: string[], role: string, announced: boolean | null, error: string | null}} RingNode
 * @typedef {{rings: {name: string, nodes: RingNode[]}[], changing?: boolean, problems: string[]}} RingLayout
 * @typedef {{size: number, message: {id: string | null, key: string | null, headers: object, body?: string,
 *   body_base64?: string, reason: string, attempts: number, parked: boolean}}} DeadLetter
 * @typedef {'error' | 'warning' | 'ok'} Severity Also a CSS class.
 * @typedef {{severity: Severity, text: string}} Alert
 */

const STATUS_POLL_INTERVAL_MS = 1000;
const BROKER_POLL_INTERVAL_MS = 10_000;
const GET_TIMEOUT_MS = 30_000;
const CHART_SAMPLE_COUNT = 60;
const MAX_VISIBLE_QUEUES = 48;
const MAX_SUMMARY_QUEUE_ALERTS = 6;
const MAX_SUMMARY_RING_ALERTS = 3;
/** A queue counts as stalled once its oldest spooled message exceeds this age. */
const STALL_THRESHOLD_SECONDS = 60;
const SEVERITY_ORDER = ['error', 'warning', 'ok'];
const SEVERITY_LABELS = { error: 'stalled', warning: 'warning', ok: 'healthy' };

/** @type {Map<string, QueueState>} Keyed by `formatQueueKey`. */
const queues = new Map();
/** @type {Map<string, RingLayout>} Keyed by target name. */
const ringLayouts = new Map();
/** @type {string[]} */
let targets = [];

// Formatting

const formatCompactNumber = new Intl.NumberFormat('en', { notation: 'compact', maximumFractionDigits: 1 }).format;
const formatError = (/** @type {unknown} */ error) => (error instanceof Error ? error.message : String(error));
const formatQueueKey = (/** @type {QueueId} */ { queue, target }) => `${target} ${queue}`;

/** @param {number} count @param {string} noun */
function formatCount(count, noun) {
  return `${count.toLocaleString('en')} ${noun}${count === 1 ? '' : 's'}`;
}

/** @param {number | null | undefined} seconds */
function formatAge(seconds) {
  if (seconds == null) return '–';
  if (seconds < 120) return `${Math.round(seconds)} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  if (seconds < 172_800) return `${Math.round(seconds / 3600)} h`;
  return `${Math.round(seconds / 86_400)} d`;
}

// DOM helpers

const getElement = (/** @type {string} */ id) => /** @type {HTMLElement} */ (document.getElementById(id));
const getInput = (/** @type {string} */ name) => /** @type {HTMLInputElement} */ (document.querySelector(`[name=${name}]`));

/** @param {string} tag @param {string} className @param {...(Node | string)} children */
function createElement(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

/** @param {string} tag @param {Record<string, string>} attributes */
function createSvgElement(tag, attributes) {
  const element = document.createElementNS('http://www.w3.org/2000/svg', tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

/** @param {string} label @param {() => void} handleClick */
function createButton(label, handleClick) {
  const button = createElement('button', '', label);
  button.onclick = handleClick;
  return button;
}

/**
 * Like `parent.replaceChildren`, but keeps unchanged elements, to preserve focus and text selection.
 * @param {Element} parent @param {Element[]} children
 */
function patchChildren(parent, children) {
  for (const [index, child] of children.entries()) {
    const existing = parent.children[index];
    if (!existing) {
      parent.append(child);
    } else if (existing.matches('article') && existing.getAttribute('data-name') === child.getAttribute('data-name')) {
      existing.className = child.className;
      patchChildren(existing, [...child.children]);
    } else if (!existing.isEqualNode(child)) {
      existing.replaceWith(child);
    }
  }
  for (const surplus of [...parent.children].slice(children.length)) surplus.remove();
}

// Alerts

/** @param {QueueState} state */
function collectAlerts({ spool, brokerStatus, blockedReason, target }) {
  /** @type {Alert[]} */
  const alerts = [];
  const addError = (/** @type {string} */ text) => alerts.push({ severity: 'error', text });
  const addWarning = (/** @type {string} */ text) => alerts.push({ severity: 'warning', text });

  if (blockedReason) addError(blockedReason);
  if (spool?.waiting) {
    const backlog = `${formatCount(spool.waiting, 'message')} waiting`;
    if (spool.last_error) {
      addError(`${backlog}: ${spool.last_error}`);
    } else if ((spool.oldest_age_seconds ?? 0) > STALL_THRESHOLD_SECONDS) {
      addError(`${backlog}, the oldest for ${formatAge(spool.oldest_age_seconds)}`);
    }
    if (alerts.length > 0 && !targets.includes(target)) addError(`this agent does not forward to ${target}`);
  } else if (spool?.last_error && !spool.accepted) {
    // An unreadable spool is reported with an error and zero counts.
    addError(spool.last_error);
  } else if (brokerStatus?.error) {
    addWarning(brokerStatus.error);
  }

  if (brokerStatus?.ready && brokerStatus.consumers === 0) {
    addWarning(`${formatCount(brokerStatus.ready, 'message')} on the broker, and no consumer`);
  }
  if (brokerStatus?.dead) addWarning(formatCount(brokerStatus.dead, 'dead letter'));
  if (spool?.parked) addWarning(formatCount(spool.parked, 'parked message'));
  if (spool?.damaged) addWarning(formatCount(spool.damaged, 'damaged message'));
  return alerts;
}

/** @param {Alert[]} alerts @returns {Severity} */
function getHighestSeverity(alerts) {
  if (alerts.some(({ severity }) => severity === 'error')) return 'error';
  return alerts.length > 0 ? 'warning' : 'ok';
}

/** Returns the first `MAX_VISIBLE_QUEUES` queues, sorted by severity and then by name. */
function selectVisibleQueues() {
  const getRank = (/** @type {QueueState} */ state) => SEVERITY_ORDER.indexOf(getHighestSeverity(collectAlerts(state)));
  return [...queues.values()]
    .sort((left, right) => getRank(left) - getRank(right) || left.queue.localeCompare(right.queue))
    .slice(0, MAX_VISIBLE_QUEUES);
}

/** @param {RingLayout} layout */
function collectRingAlertTexts({ rings, problems }) {
  const failedNodes = rings.flatMap(({ nodes }) => nodes).filter(({ error }) => error);
  return [...problems, ...failedNodes.map(({ error }) => `A node is down: ${error}`)];
}

// Rendering

/** @param {RateSample[]} samples @param {number} peakRate */
function createChart(samples, peakRate) {
  const viewBox = `1 0 ${CHART_SAMPLE_COUNT - 1} 100`;
  const svg = createSvgElement('svg', { viewBox, preserveAspectRatio: 'none', 'aria-hidden': 'true' });
  // The latest sample is at the right edge.
  const firstX = CHART_SAMPLE_COUNT + 1 - samples.length;
  for (const series of /** @type {const} */ (['inbound', 'outbound'])) {
    const points = samples.map((sample, index) => `${firstX + index},${100 - (95 * sample[series]) / (peakRate || 1)}`);
    svg.append(createSvgElement('polyline', { class: series, points: points.join(' ') }));
  }
  return svg;
}

/** @param {string} label @param {string} value */
function createStatistic(label, value) {
  return createElement('div', '', createElement('dt', '', label), createElement('dd', '', value));
}

/** @param {QueueState} state */
function createQueueCard(state) {
  const { spool, brokerStatus, samples } = state;
  const alerts = collectAlerts(state);
  const severity = getHighestSeverity(alerts);
  const peakRate = Math.max(0, ...samples.flatMap(({ inbound, outbound }) => [inbound, outbound]));
  const latestSample = samples.at(-1) ?? { inbound: 0, outbound: 0 };
  const formatBrokerCount = (/** @type {number | undefined} */ count) =>
    (count == null ? '–' : formatCompactNumber(count) + (brokerStatus?.partial ? '+' : ''));

  const card = createElement('article', `card ${severity}`,
    createElement('div', 'row',
      createElement('h3', '', state.queue),
      createElement('span', severity, SEVERITY_LABELS[severity])),
    createElement('div', 'muted', state.target),
    createElement('dl', '',
      createStatistic('Waiting', formatCompactNumber(spool?.waiting ?? 0)),
      createStatistic('Oldest', formatAge(spool?.oldest_age_seconds)),
      createStatistic('On broker', formatBrokerCount(brokerStatus?.ready)),
      createStatistic('Dead', formatBrokerCount(brokerStatus?.dead))),
    createChart(samples, peakRate),
    createElement('div', 'row legend',
      createElement('span', 'inbound', `━ in ${formatCompactNumber(latestSample.inbound)}/s`),
      createElement('span', 'outbound', `╍ out ${formatCompactNumber(latestSample.outbound)}/s`),
      createElement('span', 'muted', `peak ${formatCompactNumber(peakRate)}/s`)),
    ...alerts.map((alert) => createElement('p', alert.severity, alert.text)));
  if (spool?.parked || brokerStatus?.dead) {
    card.append(createElement('p', '', createButton('Inspect', () => showDeadLetters(state))));
  }
  card.dataset.name = formatQueueKey(state);
  return card;
}

/** @param {string} ringName @param {RingNode} node */
function createNodeRow(ringName, node) {
  const health = node.error ? createElement('span', 'error', 'down') : createElement('span', 'ok', 'up');
  const description = `ring ${ringName}, ${node.role}${node.announced === false ? ', not announced' : ''}`;
  return createElement('div', '',
    createElement('p', 'row', createElement('span', '', node.addresses.join(', ')), health),
    createElement('div', 'muted', description));
}

/** @param {string} target @param {RingLayout} layout */
function createRingCard(target, layout) {
  const nodeRows = layout.rings.flatMap(({ name, nodes }) => nodes.map((node) => createNodeRow(name, node)));
  const card = createElement('div', 'card', createElement('h3', '', target), ...nodeRows);
  for (const problem of layout.problems) card.append(createElement('p', 'warning', problem));
  if (layout.changing) card.append(createElement('p', 'warning', 'keys are being moved'));
  return card;
}

/** @param {Severity} severity @param {string} headline @param {string[]} lines */
function renderSummary(severity, headline, lines) {
  const summary = getElement('summary');
  summary.className = `card ${severity}`;
  patchChildren(summary, [createElement('h3', '', headline), ...lines.map((line) => createElement('p', '', line))]);
  document.title = severity === 'ok' ? 'Lina' : `Lina: ${headline}`;
}

function renderDashboard() {
  const visibleQueues = selectVisibleQueues();
  const queueAlerts = visibleQueues.flatMap((state) => collectAlerts(state).map(({ text }) => `${state.queue}: ${text}`));
  const ringAlerts = [...ringLayouts.values()].flatMap(collectRingAlertTexts);
  const lines = [...queueAlerts.slice(0, MAX_SUMMARY_QUEUE_ALERTS), ...ringAlerts.slice(0, MAX_SUMMARY_RING_ALERTS)];
  const stalledCount = [...queues.values()].filter((state) => getHighestSeverity(collectAlerts(state)) === 'error').length;
  if (stalledCount > 0) {
    renderSummary('error', `${formatCount(stalledCount, 'queue')} stalled`, lines);
  } else {
    renderSummary(lines.length > 0 ? 'warning' : 'ok', 'No queue is stalled', lines);
  }

  const queueElements = visibleQueues.map(createQueueCard);
  const hiddenCount = queues.size - visibleQueues.length;
  if (queues.size === 0) {
    queueElements.push(createElement('p', 'muted', 'Nothing has been sent or received yet.'));
  } else if (hiddenCount > 0) {
    queueElements.push(createElement('p', 'muted', `${formatCount(hiddenCount, 'more queue')} not shown`));
  }
  patchChildren(getElement('queues'), queueElements);
  patchChildren(getElement('rings'), [...ringLayouts].map(([target, layout]) => createRingCard(target, layout)));
  patchChildren(getInput('target'), targets.map((target) => new Option(target, target)));
}

// Polling

const sleep = (/** @type {number} */ durationMs) => new Promise((resolve) => setTimeout(resolve, durationMs));

/**
 * Sends a GET request, or a POST request if `body` is given. Shows the login form after a 401.
 * @param {string} path @param {object} [body]
 */
async function fetchJson(path, body) {
  const token = sessionStorage.getItem('token');
  const options = body ? { method: 'POST', body: JSON.stringify(body) } : { signal: AbortSignal.timeout(GET_TIMEOUT_MS) };
  const response = await fetch(path, { headers: token ? { authorization: `Bearer ${token}` } : {}, ...options });
  getElement('login').hidden = response.status !== 401;
  const responseBody = await response.json();
  if (!response.ok) throw new Error(responseBody.error);
  return responseBody;
}

/** @param {QueueId} queueId @param {string} endpoint */
function buildQueuePath({ queue, target }, endpoint) {
  return `v1/queues/${encodeURIComponent(queue)}/${endpoint}?target=${encodeURIComponent(target)}`;
}

/**
 * Stores `spool` in `state`, and appends a rate sample.
 * @param {QueueState} state @param {SpoolReport} spool @param {number} nowMs
 */
function recordSpoolReport(state, spool, nowMs) {
  if (state.spool) {
    const elapsedSeconds = (nowMs - (state.sampledAtMs ?? 0)) / 1000;
    const inbound = Math.max(0, spool.accepted - state.spool.accepted) / elapsedSeconds;
    const outbound = Math.max(0, spool.forwarded - state.spool.forwarded) / elapsedSeconds;
    state.samples = [...state.samples, { inbound, outbound }].slice(-CHART_SAMPLE_COUNT);
  }
  state.spool = spool;
  state.sampledAtMs = nowMs;
}

/** Rebuilds `queues` from the agent's status. A queue that is still listed keeps its state. */
async function refreshQueues() {
  /** @type {{targets: string[], spools: SpoolReport[], receiving: (QueueId & {trouble: string | null})[]}} */
  const status = await fetchJson('v1/status');
  const nowMs = performance.now();
  targets = status.targets;

  const previousQueues = new Map(queues);
  queues.clear();
  const getOrInsertState = (/** @type {QueueId} */ { queue, target }) => {
    const key = formatQueueKey({ queue, target });
    const state = queues.get(key) ?? previousQueues.get(key) ?? { queue, target, samples: [] };
    queues.set(key, state);
    return state;
  };
  for (const state of previousQueues.values()) state.blockedReason = null;
  for (const consumer of status.receiving) getOrInsertState(consumer).blockedReason = consumer.trouble;
  for (const spool of status.spools) recordSpoolReport(getOrInsertState(spool), spool, nowMs);
}

async function pollAgentStatus() {
  while (true) {
    try {
      await refreshQueues();
      renderDashboard();
      getElement('content').hidden = false;
      getElement('last-updated').textContent = `updated ${new Date().toLocaleTimeString()}`;
    } catch (error) {
      const headline = getElement('login').hidden ? 'The agent is not responding' : 'A token is needed';
      renderSummary('error', headline, [formatError(error)]);
    }
    await sleep(STATUS_POLL_INTERVAL_MS);
  }
}

/** @param {QueueState} state */
async function refreshBrokerStatus(state) {
  state.brokerStatus = await fetchJson(buildQueuePath(state, 'status')).catch((error) => ({ error: formatError(error) }));
}

/**
 * Each target has its own loop with one request in flight, so an unresponsive broker delays no other.
 * @param {string} target
 */
async function pollBroker(target) {
  let pageOffset = 0;
  while (true) {
    if (!document.hidden) {
      const layout = await fetchJson(`v1/rings?target=${encodeURIComponent(target)}`)
        .catch((error) => ({ rings: [], problems: [formatError(error)] }));
      ringLayouts.set(target, layout);

      // Also poll one page of the hidden queues per round, so that their alerts are detected.
      const visibleQueues = selectVisibleQueues().filter((state) => state.target === target);
      const hiddenQueues = [...queues.values()].filter((state) => state.target === target && !visibleQueues.includes(state));
      pageOffset += MAX_VISIBLE_QUEUES;
      if (pageOffset >= hiddenQueues.length) pageOffset = 0;
      const hiddenPage = hiddenQueues.slice(pageOffset, pageOffset + MAX_VISIBLE_QUEUES);
      for (const state of [...visibleQueues, ...hiddenPage]) await refreshBrokerStatus(state);
    }
    await sleep(BROKER_POLL_INTERVAL_MS);
  }
}

// Dead letters

/** @param {QueueId} queueId @param {DeadLetter} deadLetter */
function createDeadLetterDetails(queueId, { size, message }) {
  const { id, key, headers } = message;
  const metadata = [
    `id ${id ?? 'none'}`,
    key == null ? 'no key' : `key ${key}`,
    formatCount(size, 'byte'),
    formatCount(message.attempts, 'attempt'),
  ];
  const details = createElement('details', '',
    createElement('summary', '',
      createElement('span', 'warning', message.parked ? 'Parked: ' : 'Dead: '),
      message.reason,
      createElement('div', 'muted', metadata.join(' · '))),
    createElement('pre', '', message.body ?? `base64: ${message.body_base64}`));
  if (Object.keys(headers).length > 0) details.append(createElement('pre', '', JSON.stringify(headers, null, 2)));
  if (id != null) details.append(createButton('Replay', () => replayDeadLetters(queueId, { ids: [id] })));
  return details;
}

/** @param {QueueId} queueId @param {string} [notice] Text to show above the list. */
async function showDeadLetters(queueId, notice) {
  getInput('queue').value = queueId.queue;
  getInput('target').value = queueId.target;
  const renderList = (/** @type {Node[]} */ ...elements) => {
    if (notice) elements.unshift(createElement('p', '', notice));
    getElement('dead-letter-list').replaceChildren(...elements);
  };
  const confirmAndReplayAll = () => {
    if (confirm(`Resend all of these messages to ${queueId.queue}?`)) replayDeadLetters(queueId, { all: true });
  };

  renderList(createElement('p', 'muted', 'Loading…'));
  try {
    /** @type {{letters: DeadLetter[], more: boolean, error: string | null}} */
    const { letters: deadLetters, more: hasMore, error } = await fetchJson(buildQueuePath(queueId, 'dead'));
    const count = formatCount(deadLetters.length, 'message');
    const heading = createElement('p', 'row', `${hasMore ? 'The first ' : ''}${count} in ${queueId.queue}`);
    if (deadLetters.length > 0) heading.append(createButton('Replay all', confirmAndReplayAll));
    const errorElements = error ? [createElement('p', 'error', error)] : [];
    renderList(heading, ...errorElements, ...deadLetters.map((deadLetter) => createDeadLetterDetails(queueId, deadLetter)));
  } catch (error) {
    renderList(createElement('p', 'error', formatError(error)));
  }
  getElement('dead-letters').scrollIntoView({ block: 'nearest' });
}

/** @param {QueueId} queueId @param {{ids: string[]} | {all: true}} selection */
async function replayDeadLetters(queueId, selection) {
  getElement('dead-letter-list').replaceChildren(createElement('p', 'muted', 'Replaying…'));
  const notice = await fetchJson(buildQueuePath(queueId, 'dead/replay'), selection).then(
    ({ replayed }) => `Replayed ${formatCount(replayed, 'message')}.`,
    (error) => `The replay did not finish: ${formatError(error)}`);
  await showDeadLetters(queueId, notice);

  const state = queues.get(formatQueueKey(queueId));
  if (state) await refreshBrokerStatus(state);
}

// Startup

getElement('login').onsubmit = (event) => {
  event.preventDefault();
  // A token is visible ASCII. Remove pasted whitespace and other characters.
  sessionStorage.setItem('token', getInput('token').value.replace(/[^!-~]/g, ''));
};
getElement('dead-letter-form').onsubmit = (event) => {
  event.preventDefault();
  showDeadLetters({ queue: getInput('queue').value.trim(), target: getInput('target').value });
};
getElement('summary').replaceChildren();
pollAgentStatus();
// The first status response sets `targets`.
while (targets.length === 0) await sleep(50);
for (const target of targets) pollBroker(target);
