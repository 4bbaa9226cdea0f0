// The list of turns, one turn's coloured text, and one step's tree. Users' text only ever becomes text nodes.
"use strict";

const $ = (id) => document.getElementById(id);
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const turns = JSON.parse($("turns").textContent);
const categories = [...new Set(turns.map((turn) => turn.category))];
const ORDERS = {
  input: () => 0,
  best: (turn) => -(turn.length ?? 0),
  worst: (turn) => turn.length ?? Number.MAX_VALUE,
  problems: (turn) => (turn.divergence?.kind === "fault" || turn.error ? -2 : turn.divergence ? -1 : 0),
};
let shown;

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function listTurns() {
  const query = $("search").value.toLowerCase();
  const category = categories[$("only").selectedIndex - 1];
  const key = ORDERS[$("order").value];
  const found = turns
    .filter((turn) => (category === undefined || turn.category === category) && turn.words.includes(query))
    .sort((a, b) => key(a) - key(b));
  $("count").replaceChildren(
    element("span", "", `${found.length < turns.length ? `${found.length} of ` : ""}${counted(turns.length, "turn")}`),
    element("span", "", "tokens per step"),
  );
  $("list").replaceChildren(...found.map((turn) => turn.button));
  $("list").scrollTop = 0;
  $("turn").hidden = !found.length;
  if (found.length) showTurn(found[0]);
}

function showTurn(turn) {
  shown?.button.removeAttribute("aria-current");
  shown = turn;
  turn.button.setAttribute("aria-current", "true");
  const steps = turn.emitted.length;
  const ending = { stop: "stopped", length: "reached the length limit" }[turn.finish] ?? turn.finish;
  $("name").textContent = turn.name;
  $("facts").textContent = `${turn.category} · ${counted(turn.tokens, "token")} · ${counted(steps, "step")} · ${ending}`;
  const { position, kind } = turn.divergence ?? {};
  $("problem").textContent = turn.error ?? (kind ? `First differs from plain decoding at new token ${position}: ${kind}.` : "");
  $("problem").hidden = !$("problem").textContent;
  $("prompt").textContent = turn.prompt;
  $("asked").hidden = !turn.prompt;
  $("key").hidden = !turn.pieces && !turn.trees;
  $("text").replaceChildren(...(turn.pieces?.length ? colouredText(turn) : [turn.text]));
  $("steps").hidden = !steps;
  $("step").max = steps - 1;
  if (steps) showStep(Math.max(0, turn.accepted.findIndex((count) => count > 0)));
  $("text").scrollTop = 0;
}

// The prompt pass gives the first token. Each step then gives its accepted draft tokens, and the target's own.
function colouredText(turn) {
  const token = (position, source) => {
    const parted = position === turn.divergence?.position ? " parted" : "";
    const piece = turn.pieces[position];
    return element("span", source + parted + (piece.startsWith("\n") ? " break" : ""), piece);
  };
  let position = 1;
  const steps = turn.emitted.map((emitted, step) => {
    const span = element("span", "step");
    for (let i = 0; i < emitted; i++) span.append(token(position++, i < turn.accepted[step] ? "draft" : "target"));
    span.onclick = () => showStep(step);
    return span;
  });
  return [token(0, "target"), ...steps];
}

function showStep(step) {
  const last = shown.emitted.length - 1;
  const tree = shown.trees?.[step];
  $("step").value = step;
  $("back").disabled = step === 0;
  $("next").disabled = step === last;
  $("outcome").replaceChildren(
    element("b", "", `Step ${step + 1} of ${last + 1}. `),
    shown.proposed[step]
      ? `${shown.accepted[step]} of ${counted(shown.proposed[step], "draft token")} accepted.`
      : "Nothing was drafted.",
    shown.rejections[step] ?? "",
    tree ? "" : " No tree was recorded for this turn.",
  );
  $("tree").hidden = !tree;
  $("tree").replaceChildren(...(tree ? [drawTree(tree, step)] : []));

  $("text").querySelector(".current")?.classList.remove("current");
  const span = $("text").querySelectorAll(".step")[step];
  span?.classList.add("current");
  const offset = (span?.offsetTop ?? 0) - $("text").scrollTop;
  if (offset < 0 || offset > $("text").clientHeight - 24) $("text").scrollTop += offset - $("text").clientHeight / 2;
}

// The accepted path comes first among its siblings, so it reads as the top line.
function drawTree({ tokens, parents, path }, step) {
  const accepted = shown.accepted[step];
  const kept = [0, ...path.filter((node) => node > 0).slice(0, accepted)]; // a stop may cut the path short
  const branch = (kind, piece) => {
    const label = piece.replaceAll("\n", "↵").replaceAll("\t", "⇥").replace(/^ +| +$/g, (run) => "·".repeat(run.length));
    return element("li", "", element("span", `node ${kind}`, label || "…"), element("ul", ""));
  };
  const branches = tokens.map((token, node) =>
    branch(node === 0 ? "root" : kept.includes(node) ? "draft" : "refused", shown.tree_pieces?.[token] ?? `#${token}`),
  );
  branches.forEach((child, node) => {
    if (node > 0) branches[parents[node]].lastChild[kept.includes(node) ? "prepend" : "append"](child);
  });
  if (shown.emitted[step] > accepted) {
    const position = sum(shown.emitted.slice(0, step + 1));
    const ended = shown.finish === "stop" && position === shown.tokens - 1;
    branches[kept.at(-1)].lastChild.prepend(branch("target", shown.pieces?.[position] || (ended ? "(end)" : "")));
  }
  return element("ul", "", branches[0]);
}

for (const turn of turns) {
  turn.name = turn.turn ? `${turn.id}, turn ${turn.turn + 1}` : turn.id;
  turn.length = turn.emitted.length ? sum(turn.emitted) / turn.emitted.length : null;
  turn.words = [turn.id, turn.category, turn.prompt, turn.pieces?.join(""), turn.text].join("\n").toLowerCase();
  const flag = turn.error ? "error" : turn.divergence?.kind;
  turn.button = element(
    "button",
    "",
    element("span", "", element("b", "", turn.name), element("small", "", turn.category, turn.trees ? " · trees" : "")),
    flag ? element("em", "", flag) : "",
    turn.length?.toFixed(2) ?? "–",
  );
  turn.button.onclick = () => showTurn(turn);
}
for (const category of categories) $("only").append(element("option", "", category));
for (const id of ["search", "only", "order"]) $(id).oninput = listTurns;
$("step").oninput = () => showStep($("step").valueAsNumber);
$("back").onclick = () => showStep($("step").valueAsNumber - 1);
$("next").onclick = () => showStep($("step").valueAsNumber + 1);
document.querySelector("nav").hidden = turns.length === 1;
listTurns();

if (window.frameElement) {
  new ResizeObserver(() => (frameElement.style.height = `${document.body.offsetHeight + 1}px`)).observe(document.body);
}
