// Everything from the server goes in as a text node or an attribute, never as markup.
const SVG_TAGS = ["svg", "polyline", "line", "text"];
const WINDOW_SECONDS = 180;

function el(tag, attributes, ...children) {
  const node = SVG_TAGS.includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat());
  return node;
}

const table = (heads, rows) =>
  el("table", {}, el("tr", {}, heads.map((head) => el("th", {}, head))),
    rows.map((row) => el("tr", {}, row.map((cell) => el("td", {}, cell)))));
const short = (value) => (value === null ? "" : String(Number(value.toPrecision(3))));
const PAGE = 50, COLOURS = 8;
let offset = 0;

function series(model, version) {
  const all = new Set([...model.versions, ...model.traffic].map((each) => each.version));
  return `series${[...all].sort((a, b) => a - b).indexOf(version) % COLOURS}`;
}

async function get(path) {
  const reply = await fetch(new URL(path, location.origin));
  const document = await reply.json();
  if (!reply.ok) throw new Error(document.error);
  return document;
}

function show(id, nodes) {
  // Replacing what has not changed would drop the reader's selection.
  const old = document.getElementById(id), fresh = old.cloneNode();
  fresh.append(...nodes);
  if (!old.isEqualNode(fresh)) old.replaceWith(fresh);
}

function chart(model, field, title) {
  const top = Math.max(...model.traffic.map((point) => point[field]), 0) || 1;
  const x = (at) => 300 - (300 * (model.now - at)) / WINDOW_SECONDS;
  const lines = [...new Set(model.traffic.map((point) => point.version))].map((version) => {
    const points = model.traffic.filter((point) => point.version === version);
    const places = points.map((point) => `${x(point.at)},${104 - (86 * point[field]) / top}`);
    return el("polyline", { class: series(model, version), points: places.join(" ") });
  });
  const swaps = model.swaps.flatMap(({ at, version }) => [
    el("line", { x1: x(at), x2: x(at), y1: 0, y2: 110 }),
    el("text", { x: x(at) - 3, y: 11, "text-anchor": "end" }, `v${version}`),
  ]);
  return el("figure", {}, el("figcaption", {}, title),
    el("svg", { viewBox: "0 0 300 110", role: "img", "aria-label": title },
      el("text", { x: 4, y: 22 }, short(top)), el("text", { x: 4, y: 106 }, "0"), lines, swaps));
}

function evidence(title, seen, reason = "") {
  if (!seen.candidate.calls) return [el("h3", {}, title), el("p", {}, reason || "It has had no calls yet.")];
  const sides = ["serving", "candidate"].map((side) =>
    [side, seen[side].calls, seen[side].errors, seen[side].non_finite, short(seen[side].p99_ms)]);
  const outputs = Object.entries(seen.outputs).map(([name, o]) =>
    [name, short(o.largest_difference), short(o.mean_difference), short(o.top1_agreement), o.mismatched_calls]);
  return [
    el("h3", {}, title),
    table(["", "Calls", "Errors", "Non-finite", "p99 in the model, ms"], sides),
    outputs.length ? table(["Output", "Largest difference", "Mean", "Top-1 agreement", "Other shape"], outputs) : "",
  ];
}

function timeSplit(model) {
  if (!model.time_split.length) return [];
  const rows = model.time_split.map((t) => [el("b", { class: series(model, t.version) }, t.version),
    ...[t.queue_ms, t.run_ms, t.other_ms, t.batch_rows].map(short)]);
  return [el("h3", {}, "A call's mean time, ms"),
    table(["Version", "In the queue", "In the model", "Decoding, encoding and transport", "Rows in its batch"], rows)];
}

function history(events) {
  const rows = events.slice(-10).reverse().map((e) => [new Date(1000 * e.at).toLocaleString(), e.what, e.why]);
  return rows.length ? [el("h3", {}, "History"), table(["When", "What", "Why"], rows)] : [];
}

function details(model, events) {
  const rows = model.versions.map((v) => [
    el("b", { class: series(model, v.version) }, v.version),
    el("span", { class: v.state }, v.state),
    v.share ? `${short(100 * v.share)}%` : "",
    Object.keys(model.labels).filter((label) => model.labels[label] === v.version).join(", "),
    `${v.replicas.length} ${v.device}`,
    v.memory_bytes ? `${Math.round(v.memory_bytes / 1e6)} MB${v.shared ? ", shared" : ""}` : "",
    v.reason ? el("span", { class: v.state === "CANDIDATE" ? "" : "problem" }, v.reason) : v.note,
  ]);
  const rejected = model.versions.find((v) => v.evidence);
  return [
    el("h2", {}, model.name),
    el("p", { class: "faint" }, `${model.base_path} (${model.platform})`),
    ...model.warnings.map((text) => el("p", { class: "problem" }, text)),
    ...(model.loaded ? [] : [el("p", {}, "It loads at its first call.")]),
    ...model.overrides.map((key) => el("p", {}, `An operator's decision overrides ${key}.`)),
    table(["Version", "State", "Share", "Labels", "Replicas", "Memory", ""], rows),
    el("h3", {}, "The last three minutes"),
    el("div", { class: "charts" }, chart(model, "rate", "Calls a second"),
      chart(model, "error_rate", "Errors a second"), chart(model, "p99_ms", "p99, ms")),
    ...timeSplit(model),
    ...(model.rollout ? evidence(`Rollout of version ${model.rollout.version}: ${model.rollout.stage}`, model.rollout.evidence, model.rollout.waiting) : []),
    ...(model.shadow ? evidence("Shadow", model.shadow) : []),
    ...(rejected ? evidence(`Why version ${rejected.version} was rejected`, rejected.evidence, rejected.reason) : []),
    ...history(events),
  ];
}

function sample(name, info, takesBytes) {
  const sizes = info.tensor_shape?.unknown_rank ? [1] : (info.tensor_shape?.dim ?? []).map((d) => Math.abs(d.size));
  if (sizes.reduce((a, b) => a * b, 1) > 500) return undefined;
  const text = takesBytes || name.endsWith("_bytes") ? { b64: "" } : "";
  const value = { DT_STRING: text, DT_BOOL: false }[info.dtype] ?? 0;
  return sizes.reduceRight((inner, size) => Array(size).fill(inner), value);
}

function signature(path, name, { inputs, outputs }, takesBytes) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const shape = (s) => (!s || s.unknown_rank ? "any" : `[${s.dim.map((d) => d.size).join(", ")}]`);
  const rows = (side, infos) => Object.entries(infos).sort().map(([key, info]) => [side, key, info.dtype, shape(info.tensor_shape)]);
  const values = Object.entries(inputs).sort().map(([key, info]) => [key, sample(key, info, takesBytes)]);
  const body = values.some(([, value]) => value === undefined)
    ? "@request.json" : JSON.stringify({ signature_name: name, inputs: Object.fromEntries(values) });
  const command = `curl ${quoted(`${location.origin}${path}:predict`)} -d ${quoted(body)}`;
  const text = el("pre", {}, command), copy = el("button", {}, "Copy");
  copy.onclick = () => {
    getSelection().selectAllChildren(text);
    navigator.clipboard?.writeText(command);
  };
  return [el("h3", {}, `Signature ${name}`),
    table(["", "Name", "Type", "Shape"], [...rows("in", inputs), ...rows("out", outputs)]), text, copy];
}

let described = "";

async function showSignatures(model) {
  const path = `/v1/models/${encodeURIComponent(model.name)}`, key = `${path}/${model.default_version}`;
  if (key === described) return;
  const all = model.default_version === null ? {} : (await get(`${path}/metadata`)).metadata.signature_def.signature_def;
  const facts = model.versions.find((v) => v.version === model.default_version)?.signatures ?? {};
  const names = Object.keys(all).filter((name) => !name.startsWith("__saved_model_")).sort();
  document.getElementById("signatures").replaceChildren(...names.flatMap((name) => signature(path, name, all[name], facts[name]?.takes_bytes)));
  described = key;
}

async function refresh() {
  try {
    const query = new URLSearchParams({ filter: document.getElementById("filter").value, offset, limit: PAGE });
    const { models, total, warnings } = await get(`/admin/models?${query}`);
    const chosen = decodeURIComponent(location.hash.slice(1)) || models[0]?.name;
    show("models", models.map((m) => {
      const state = !m.loaded ? "not loaded" : m.default_version === null ? "not serving" : `version ${m.default_version}`;
      return el("a", { href: `#${encodeURIComponent(m.name)}`, ...(m.name === chosen && { "aria-current": "page" }) }, m.name,
        el("small", { class: state === "not serving" || m.warnings.length ? "problem" : "faint" }, state));
    }));
    document.getElementById("pages").hidden = total <= PAGE;
    document.getElementById("previous").disabled = !offset;
    document.getElementById("next").disabled = offset + PAGE >= total;
    show("range", [`${offset + 1} to ${offset + models.length} of ${total}`]);
    if (chosen === undefined) {
      show("model", ["No models."]);
    } else {
      const path = `/admin/models/${encodeURIComponent(chosen)}`;
      const [model, past] = await Promise.all([get(path), get(`${path}/history`)]);
      show("model", details(model, past.history));
      await showSignatures(model);
    }
    show("notice", [warnings.join(" ")]);
  } catch (error) {
    show("notice", [error instanceof TypeError ? `The server does not answer: ${error.message}` : error.message]);
  }
}

function turnTo(first) {
  offset = first;
  refresh();
}

document.getElementById("filter").oninput = () => turnTo(0);
document.getElementById("previous").onclick = () => turnTo(offset - PAGE);
document.getElementById("next").onclick = () => turnTo(offset + PAGE);
addEventListener("hashchange", refresh);
for (;;) {
  await refresh();
  await new Promise((resolve) => setTimeout(resolve, 2000));
}
