// A canvas that can be zoomed, moved and hovered, and the axes that charts draw on one.

/** The visible part of an axis. */
class Range {
  constructor(min, max, least) {
    Object.assign(this, { min, max: Math.max(max, min + least), least });
    this.reset();
  }
  get span() { return this.to - this.from; }
  reset() { [this.from, this.to] = [this.min, this.max]; }
  at(fraction) { return this.from + fraction * this.span; }
  fraction(value) { return (value - this.from) / this.span; }
  show(from, span) {
    this.from = clamp(from, this.min, this.max - span);
    this.to = this.from + span;
  }
  move(fraction) { this.show(this.at(fraction), this.span); }
  zoom(factor, fraction) {
    const span = clamp(this.span * factor, this.least, this.max - this.min);
    this.show(this.at(fraction) - fraction * span, span);
  }
}

/**
 * A chart gives `paint(context)`, `tip(x, y)`, and `ranges(x, y)`: each range that can be zoomed,
 * with the fraction of it at that point. Points are fractions of the area inside the margins.
 */
class Plot {
  constructor(canvas, margins) {
    Object.assign(this, { canvas, margins });
    const on = (type, listener) => canvas.addEventListener(type, listener, { passive: false });
    let grip = null;
    on("wheel", (event) => {
      const ranges = this.ranges(...this.point(event));
      // With nothing left to zoom out of, the wheel scrolls the page.
      if (event.deltaY >= 0 && ranges.every(([range]) => range.span >= range.max - range.min)) return;
      event.preventDefault();
      const factor = Math.exp(clamp(event.deltaY * (event.deltaMode ? 30 : 1), -300, 300) / 400);
      ranges.forEach(([range, fraction]) => range.zoom(factor, fraction));
      this.draw();
    });
    on("pointerdown", (event) => { grip = this.ranges(...this.point(event)); });
    on("pointermove", (event) => {
      if (grip && event.buttons) {
        const now = this.ranges(...this.point(event));
        now.forEach(([range, fraction], at) => range.move(grip[at][1] - fraction));
        grip = now;
        this.draw();
      }
      showTip(event, this.tip(...this.point(event)));
    });
    on("pointerleave", () => { grip = null; showTip(); });
    on("dblclick", () => {
      this.ranges(0, 0).forEach(([range]) => range.reset());
      this.draw();
    });
  }

  point(event) {
    const box = this.canvas.getBoundingClientRect();
    return [
      clamp((event.clientX - box.left - this.margins.left) / this.width, 0, 0.999999),
      clamp((event.clientY - box.top - this.margins.top) / this.height, 0, 0.999999),
    ];
  }

  draw() {
    const { canvas, margins } = this;
    this.width = Math.max(1, canvas.clientWidth - margins.left - margins.right);
    this.height = Math.max(1, canvas.clientHeight - margins.top - margins.bottom);
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = canvas.clientHeight * devicePixelRatio;
    const context = canvas.getContext("2d");
    context.scale(devicePixelRatio, devicePixelRatio);
    context.translate(margins.left, margins.top);
    context.font = "11px system-ui, sans-serif";
    this.paint(context);
  }

  /** Draws ticks, given as [fraction, text], and then clips to the area inside the axes. */
  axes(context, across, up) {
    const [line, muted] = [theme("line"), theme("muted")];
    context.textBaseline = "middle";
    context.textAlign = "right";
    for (const [fraction, text] of up) {
      const y = Math.round(this.height * (1 - fraction));
      context.fillStyle = line;
      context.fillRect(0, y, this.width, 1);
      context.fillStyle = muted;
      context.fillText(text, -8, y);
    }
    context.textAlign = "center";
    for (const [fraction, text] of across) {
      context.fillRect(Math.round(this.width * fraction), this.height, 1, 4);
      context.fillText(text, this.width * fraction, this.height + 13);
    }
    context.beginPath();
    context.rect(0, -2, this.width, this.height + 2);
    context.clip();
  }
}

/** The multiples of `step` in a range, as ticks. */
function ticks(range, step, text) {
  const first = Math.ceil(range.from / step);
  const length = clamp(Math.floor(range.to / step) - first + 1, 0, 64);
  return Array.from({ length }, (_, at) => (first + at) * step).map((v) => [range.fraction(v), text(v)]);
}

/** The first of 1, 2, 5, 10 and so on that is at least `least`. */
function roundStep(least) {
  const decade = 10 ** Math.floor(Math.log10(Math.max(least, 1)));
  return [1, 2, 5, 10].map((digit) => digit * decade).find((step) => step >= least);
}

