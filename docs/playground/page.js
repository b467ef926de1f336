// Joins the page's controls to the worker that runs Python.

import { Editor } from "./editor.js";
import { Pad } from "./pad.js";
import { drawChances, drawCurves, drawPlane } from "./pictures.js";
import { programs } from "./programs.js";

const PATIENCE = 2000; // milliseconds for a program to stop by itself
const STORE = "minidl playground";
const $ = (id) => document.getElementById(id);

const kept = { choice: "spiral", ...programs, ...recall() };
const kind = () => (kept.choice === "digits" ? "digits" : "plane");
const editor = new Editor($("editor"), (text) => keep({ [kind()]: text }));
const pad = new Pad($("pad"), readDigit);
let worker, state, ticket, deadline;
let points = {};
let hasModel = false;
let unprinted = "";

function recall() {
  try {
    return JSON.parse(localStorage.getItem(STORE));
  } catch {
    return {}; // the browser keeps nothing for this site
  }
}

// Only what changed is written, so that another tab's edits to the other program stay.
function keep(changes) {
  Object.assign(kept, changes);
  try {
    localStorage.setItem(STORE, JSON.stringify({ ...recall(), ...changes }));
  } catch {
    $("error").textContent = "This browser will not keep your program. Copy it before you leave.";
  }
}

/** `next` is "loading", "ready", "running", "stopping" or "broken". */
function enter(next, status) {
  state = $("trainer").dataset.state = next;
  $("status").textContent = status;
  $("run").ariaDisabled = state !== "ready"; // a button that is truly disabled loses the keyboard's focus
  $("stop").ariaDisabled = state !== "running";
  $("data").disabled = state === "running" || state === "stopping";
  clearTimeout(deadline);
}

const onMessage = {
  missing() {
    $("missing").hidden = false;
    enter("broken", "");
  },
  ready(message) {
    if (!points.spiral) drawPlane($("plane"), message.points[kept.choice]);
    points = message.points;
    enter("ready", "Ready");
  },
  printed({ text }) {
    if (!unprinted) requestAnimationFrame(showPrinted);
    unprinted += text;
  },
  figures({ curves, progress }) {
    drawCurves($("curves"), curves);
    $("progress").textContent = progress;
  },
  map: (map) => drawPlane($("plane"), points[kept.choice], map),
  error({ text, line }) {
    $("error").textContent = text;
    $("error").scrollIntoView({ block: "nearest" });
    editor.blame(line);
  },
  ended(message) {
    URL.revokeObjectURL(ticket);
    hasModel = message.hasModel;
    if (message.outcome === "Done" && !hasModel) $("progress").textContent = "To see it train, give fit callbacks=[watch]";
    enter("ready", message.outcome);
    readDigit();
  },
  reading({ chances }) {
    if (!hasModel || !pad.strokes.length) return; // it was asked for before a Run or a Clear
    drawChances($("chances"), chances);
    const best = chances.indexOf(Math.max(...chances));
    $("reading").textContent = chances.length === 10 ? `It reads ${best}` : "It needs ten outputs";
  },
};

// Text is laid out once a frame, however many lines arrive.
function showPrinted() {
  $("printed").append(unprinted);
  $("printed").scrollTop = $("printed").scrollHeight;
  unprinted = "";
}

function startPython(status) {
  worker?.terminate();
  worker = new Worker(new URL("worker.js", import.meta.url), { type: "module" });
  worker.onmessage = ({ data }) => onMessage[data.kind](data);
  worker.onerror = ({ message }) => {
    $("error").textContent = message ?? "The worker's script did not load.";
    if (state === "loading") enter("broken", "Python did not load");
    else startPython("Restarting Python…");
  };
  hasModel = false;
  enter("loading", status);
  readDigit();
}

function clearResults() {
  hasModel = false;
  unprinted = "";
  for (const id of ["error", "printed", "progress"]) $(id).replaceChildren();
  editor.blame();
  drawPlane($("plane"), points[kept.choice]);
  drawCurves($("curves"));
  readDigit();
}

function choose() {
  $("trainer").dataset.kind = kind();
  editor.text = kept[kind()];
  clearResults();
}

function run() {
  if (state !== "ready") return;
  clearResults();
  ticket = URL.createObjectURL(new Blob());
  worker.postMessage({ program: editor.text, choice: kept.choice, ticket });
  enter("running", "Running…");
}

function stop() {
  if (state !== "running") return;
  URL.revokeObjectURL(ticket);
  enter("stopping", "Stopping…");
  deadline = setTimeout(startPython, PATIENCE, "Restarting Python…");
}

function readDigit() {
  if (kind() === "digits" && hasModel && pad.strokes.length) return worker.postMessage({ ink: pad.ink() });
  drawChances($("chances"));
  $("reading").textContent = hasModel ? "Draw a digit" : "Train, then draw a digit";
}

$("run").onclick = () => {
  run();
  $("results").scrollIntoView({ block: "nearest", behavior: "smooth" }); // on a phone they are below the program
};
$("stop").onclick = stop;
$("clear").onclick = () => pad.clear();
$("reset").onclick = () => {
  if (!confirm("Replace your program with the example?")) return;
  editor.text = programs[kind()];
  keep({ [kind()]: editor.text });
};
$("data").onchange = ({ target }) => {
  keep({ choice: target.value });
  choose();
};
document.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  run();
});

for (const input of $("data").elements) input.checked = input.value === kept.choice;
choose();
startPython("Loading Python…");
