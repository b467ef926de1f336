// Holds Python, off the page's thread, so that the page answers whatever the reader's program does.

const MOST_PRINTED = 50_000; // characters in a run: an endless loop could print more than a page can take
const decoder = new TextDecoder();
let printed = 0;

function write(bytes) {
  if (printed <= MOST_PRINTED) {
    const text = decoder.decode(bytes, { stream: true });
    const shown = text.slice(0, MOST_PRINTED - printed);
    printed += text.length;
    postMessage({ kind: "printed", text: printed > MOST_PRINTED ? `${shown}\n[The rest is not shown.]` : shown });
  }
  return bytes.length;
}

// A busy worker gets no messages, and shared memory needs headers that a static host may not send.
// But it can ask whether an address for a blob still holds, and the page revokes that to say "stop".
function isRevoked(ticket) {
  const request = new XMLHttpRequest();
  request.open("GET", ticket, false);
  try {
    request.send();
    return request.status !== 200;
  } catch {
    return true;
  }
}

async function load(wheels) {
  const { loadPyodide } = await import("./runtime/pyodide.mjs");
  const pyodide = await loadPyodide({ packages: wheels.map((name) => new URL(`runtime/${name}`, location).href) });
  for (const name of ["playground.py", "points.py"]) {
    pyodide.FS.writeFile(name, await (await fetch(name)).text());
  }
  pyodide.setStdin({ stdin: () => null });
  pyodide.setStdout({ write });
  pyodide.setStderr({ write });
  return pyodide.pyimport("playground");
}

// The page hears of an error that is thrown, but not of a promise that is rejected.
onunhandledrejection = ({ reason }) => reportError(reason);

const listing = await fetch("runtime/wheels.json");
if (listing.ok) {
  const playground = await load(await listing.json());
  onmessage = ({ data: { ink, program, choice, ticket } }) => {
    if (ink) return playground.read(ink);
    printed = 0;
    playground.run(program, choice, () => isRevoked(ticket));
  };
  playground.start();
} else {
  postMessage({ kind: "missing" });
}
