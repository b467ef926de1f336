// A square to draw a digit in, by pointer or by keyboard. Places in it run from 0 to 1.

const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const KEY_STEP = 0.05;
const MNIST = { side: 28, box: 20, stroke: 2.4 }; // in pixels

function trace(pen, strokes, width) {
  Object.assign(pen, { lineWidth: width, lineCap: "round", lineJoin: "round" });
  pen.beginPath();
  for (const stroke of strokes) {
    pen.moveTo(stroke[0][0] - 1e-4, stroke[0][1]); // so that a tap leaves a dot
    for (const place of stroke) pen.lineTo(...place);
  }
  pen.stroke();
}

export class Pad {
  strokes = [];
  place = [0.5, 0.2];
  isDown = false;

  constructor(canvas, onDrawn) {
    Object.assign(this, { canvas, onDrawn });
    const placeOf = (event) => [event.offsetX / canvas.clientWidth, event.offsetY / canvas.clientHeight];
    canvas.onpointerdown = (event) => {
      if (!event.isPrimary || event.button) return;
      canvas.setPointerCapture(event.pointerId);
      this.place = placeOf(event);
      this.#lower();
    };
    canvas.onpointermove = (event) => canvas.hasPointerCapture(event.pointerId) && event.isPrimary && this.#move(placeOf(event));
    canvas.onlostpointercapture = canvas.onblur = () => this.#lift();
    canvas.onfocus = () => this.#paint();
    canvas.onkeydown = (event) => {
      const arrow = ARROWS[event.key];
      if (arrow) this.#move(this.place.map((at, axis) => at + KEY_STEP * arrow[axis]));
      else if (event.key !== " ") return;
      else if (this.isDown) this.#lift();
      else this.#lower();
      event.preventDefault();
    };
  }

  clear() {
    this.strokes = [];
    this.#lift();
  }

  /** The drawing as MNIST would have it, whatever its size and place: 784 values from 0 to 1. */
  ink() {
    const [across, down] = [0, 1].map((axis) => {
      const values = this.strokes.flat().map((place) => place[axis]);
      const [low, high] = [Math.min(...values), Math.max(...values)];
      return { middle: (low + high) / 2, length: high - low };
    });
    const scale = (MNIST.box - MNIST.stroke) / Math.max(across.length, down.length, KEY_STEP);
    const pen = new OffscreenCanvas(MNIST.side, MNIST.side).getContext("2d");
    pen.translate(MNIST.side / 2, MNIST.side / 2);
    pen.scale(scale, scale);
    pen.translate(-across.middle, -down.middle);
    trace(pen, this.strokes, MNIST.stroke / scale);
    const { data } = pen.getImageData(0, 0, MNIST.side, MNIST.side);
    return Array.from({ length: MNIST.side ** 2 }, (_, pixel) => data[4 * pixel + 3] / 255);
  }

  #lower() {
    this.isDown = true;
    this.strokes.push([this.place]);
    this.#paint();
  }

  #move(place) {
    this.place = place.map((at) => Math.min(Math.max(at, 0), 1));
    if (this.isDown) this.strokes.at(-1).push(this.place);
    this.#paint();
  }

  #lift() {
    this.isDown = false;
    this.#paint();
    this.onDrawn();
  }

  #paint() {
    const pen = this.canvas.getContext("2d");
    pen.reset();
    pen.scale(this.canvas.width, this.canvas.height);
    pen.strokeStyle = "white";
    trace(pen, this.strokes, 0.07);
    pen.strokeStyle = "orange";
    if (this.canvas.matches(":focus-visible")) trace(pen, [[this.place]], 0.04);
  }
}
