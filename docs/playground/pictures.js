// What the page draws: the plane, the curves, and the chance of each digit.

const COLOURS = [[0, 114, 220], [240, 140, 0], [0, 165, 120], [215, 75, 160]];
const colourOf = (label) => COLOURS[label % COLOURS.length];

/** The points, each [x, y, class], over the network's map if there is one. */
export function drawPlane(canvas, points = [], map) {
  const pen = canvas.getContext("2d");
  const half = canvas.width / 2;
  pen.reset();
  if (map) {
    const image = new ImageData(map.side, map.side);
    map.classes.forEach((label, at) => image.data.set([...colourOf(label), 110 * map.certainty[at] ** 2], 4 * at));
    const small = new OffscreenCanvas(map.side, map.side);
    small.getContext("2d").putImageData(image, 0, 0);
    pen.imageSmoothingQuality = "high";
    pen.drawImage(small, 0, 0, canvas.width, canvas.height);
  }
  pen.strokeStyle = "white";
  pen.lineWidth = 1.5;
  for (const [x, y, label] of points) {
    pen.fillStyle = `rgb(${colourOf(label)})`;
    pen.beginPath();
    pen.arc(half * (1 + x), half * (1 - y), 7, 0, 2 * Math.PI);
    pen.fill();
    pen.stroke();
  }
}

const FORMATS = {
  loss: (value) => value.toPrecision(3),
  accuracy: (value) => `${(100 * value).toFixed(1)}%`,
};

/** A chart of the loss and one of the accuracy. `curves` has pairs [epoch, value] under each figure's name. */
export function drawCurves(element, curves = {}) {
  const charts = Object.entries(FORMATS).map(([name, format]) => {
    const lines = [name, `val_${name}`].map((key) => (curves[key] ?? []).filter(([, value]) => isFinite(value)));
    const values = lines.flat().map(([, value]) => value);
    const [low, high] = name === "loss" ? [Math.min(0, ...values), Math.max(...values)] : [Math.min(...values), 1];
    const epochs = curves[name]?.at(-1)?.[0];
    const place = ([epoch, value]) => [(100 * (epoch - 1)) / (epochs - 1 || 1), (100 * (high - value)) / (high - low || 1)];
    const [training, validation] = lines.map((line) => line.map(place).join(" "));
    const [last, lastHeldOut] = lines.map((line) => (line.length ? format(line.at(-1)[1]) : "–"));
    // Only numbers and the names above go into this markup.
    return `<div id="${name}">
      <div><span>${name}</span> <b>${last}</b></div>
      <div class="held-out"><span>validation</span> <b>${lastHeldOut}</b></div>
      <svg viewBox="-2 -4 104 108" preserveAspectRatio="none" aria-hidden="true">
        <polyline points="${training}"/><polyline class="held-out" points="${validation}"/>
      </svg>
    </div>`;
  });
  element.innerHTML = charts.join("");
}

export function drawChances(element, chances = []) {
  const bars = Array.from({ length: 10 }, (_, digit) => {
    const bar = document.createElement("div");
    bar.textContent = digit;
    bar.style.setProperty("--chance", chances[digit] ?? 0);
    return bar;
  });
  element.replaceChildren(...bars);
}
