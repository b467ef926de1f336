// A text area whose letters are transparent, over a coloured and numbered copy of its text.

const KEYWORDS = "and as break class continue def elif else except for from if import in is lambda not or pass raise return try while with yield";
const TOKEN = new RegExp(
  String.raw`(?<comment>#.*)|(?<string>"[^"]*"|'[^']*')|(?<number>\b\d[\d.]*(?:e-?\d+)?)|(?<keyword>\b(?:${KEYWORDS.replaceAll(" ", "|")})\b)|\w+|.`,
  "gs",
);

function coloured(text) {
  const line = document.createElement("div");
  for (const { 0: token, groups } of text.matchAll(TOKEN)) {
    const className = Object.keys(groups).find((kind) => groups[kind]);
    line.append(className ? Object.assign(document.createElement("span"), { className, textContent: token }) : token);
  }
  line.normalize();
  return line;
}

export class Editor {
  constructor(element, onEdit) {
    [this.copy, this.area] = element.children;
    this.area.addEventListener("input", () => {
      this.#paint();
      onEdit(this.text);
    });
    this.area.addEventListener("beforeinput", (event) => {
      if (event.inputType === "insertLineBreak") this.#indent(event);
    });
  }

  get text() {
    return this.area.value;
  }

  set text(text) {
    this.area.value = text;
    this.#paint();
  }

  /** Marks the line of this number, from 1, and no other. */
  blame(number) {
    [...this.copy.children].forEach((line, index) => line.classList.toggle("blamed", index + 1 === number));
  }

  #paint() {
    this.copy.replaceChildren(...this.text.split("\n").map(coloured));
  }

  // Enter indents, so that Tab is free to leave the editor.
  #indent(event) {
    const line = this.text.slice(0, this.area.selectionStart).split("\n").at(-1);
    const indent = line.match(/^ */)[0] + (/[:([{]\s*(#.*)?$/.test(line) ? "    " : "");
    if (!indent) return;
    event.preventDefault();
    document.execCommand("insertText", false, `\n${indent}`); // the only way to edit that Undo knows of
  }
}
