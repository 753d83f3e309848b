// Live bytes, and each strategy's reserved bytes, over the events of the trace.

class Timeline extends Plot {
  constructor(canvas, profile, runs) {
    super(canvas, { left: 80, right: 36, top: 8, bottom: 22 });
    this.profile = profile;
    this.time = new Range(0, profile.events, Math.min(profile.events || 1, 8 * profile.stride));
    this.lines = runs.map((run) => ({ name: run.name, samples: run.reserved, colour: colourOf(run), shown: true }));
    this.marker = null;
  }

  ranges(x) { return [[this.time, x]]; }

  /** The highest sample under a column of pixels, so that no peak is lost when zoomed out. */
  highest(samples, column) {
    const index = (pixel) => this.time.at(pixel / this.width) / this.profile.stride;
    const first = Math.floor(index(column));
    return Math.max(0, ...samples.slice(first, Math.max(first + 1, Math.floor(index(column + 1)))));
  }

  paint(context) {
    const { width, height, profile, time } = this;
    const columns = (samples) => Array.from({ length: width }, (_, column) => this.highest(samples, column));
    const lines = this.lines.filter((line) => line.shown).map((line) => [line.colour, columns(line.samples)]);
    const live = columns(profile.live);
    const tops = [live, ...lines.map((line) => line[1])].map((values) => Math.max(...values));
    const size = new Range(0, 1.06 * Math.max(...tops, profile.recorded_peak ?? 0), 4);
    const y = (value) => height * (1 - size.fraction(value));
    const x = (event) => Math.round(width * time.fraction(event));
    this.axes(
      context,
      ticks(time, roundStep((time.span * 110) / width), count),
      ticks(size, 2 ** Math.ceil(Math.log2(size.span / 7)), (value) => bytes(value, true)),
    );
    const stroke = (values, colour, lineWidth) => {
      context.beginPath();
      values.forEach((value, column) => context.lineTo(column, y(value)));
      Object.assign(context, { strokeStyle: colour, lineWidth, lineJoin: "round" }).stroke();
    };

    context.fillStyle = theme("area");
    live.forEach((value, column) => context.fillRect(column, y(value), 1, height));
    const steps = profile.steps.filter((step) => step >= time.from && step <= time.to);
    context.fillStyle = theme("muted");
    if (steps.length < width / 4) steps.forEach((step) => context.fillRect(x(step), height - 6, 1, 6));
    lines.reverse().forEach(([colour, values]) => stroke(values, colour, 1.5));
    stroke(live, theme("live"), 1);

    const guide = (text, [x0, y0, x1, y1]) => {
      context.setLineDash([4, 4]);
      context.beginPath();
      context.moveTo(x0, y0);
      context.lineTo(x1, y1);
      Object.assign(context, { strokeStyle: theme("muted"), lineWidth: 1 }).stroke();
      context.textAlign = x0 > width / 2 ? "right" : "left";
      context.fillStyle = theme("ink");
      context.fillText(text, x0 + (x0 > width / 2 ? -5 : 5), y0 - (y0 === y1 ? 7 : 14));
    };
    if (profile.recorded_peak) guide("PyTorch's own peak", [0, y(profile.recorded_peak), width, y(profile.recorded_peak)]);
    if (this.marker?.at) guide(this.marker.name, [x(this.marker.at - 0.5), height, x(this.marker.at - 0.5), 0]);
  }

  tip(x) {
    const value = (samples) => bytes(this.highest(samples, Math.floor(x * this.width)));
    const lines = this.lines.filter((line) => line.shown);
    return {
      title: `event ${count(Math.floor(this.time.at(x)))}`,
      rows: [
        [keyed(theme("live"), "live"), value(this.profile.live)],
        ...lines.map((line) => [keyed(line.colour, line.name), value(line.samples)]),
      ],
    };
  }
}

