// Each allocation's size against its lifetime, both on logarithmic axes.

class Lifetimes extends Plot {
  constructor(canvas, dots) {
    super(canvas, { left: 80, right: 36, top: 8, bottom: 22 });
    this.dots = dots.map(([size, life, label, number, kept]) => ({
      size, life, label, number, kept, x: Math.log10(life), y: Math.log2(Math.max(size, 1)),
    }));
    const range = (axis, margin) => {
      const values = dots.length ? this.dots.map((dot) => dot[axis]) : [0];
      return new Range(Math.min(...values) - margin, Math.max(...values) + margin, margin);
    };
    [this.life, this.size] = [range("x", 0.2), range("y", 1)];
  }

  ranges(x, y) { return [[this.life, x], [this.size, 1 - y]]; }

  place(dot) { return [this.width * this.life.fraction(dot.x), this.height * (1 - this.size.fraction(dot.y))]; }

  paint(context) {
    const { life, size } = this;
    const fromOne = (range) => ([fraction]) => range.at(fraction) > -1e-9;
    this.axes(
      context,
      ticks(life, life.span > 2 ? 1 : life.span / 4, (power) => count(10 ** power)).filter(fromOne(life)),
      ticks(size, Math.ceil(size.span / 8), (power) => bytes(2 ** power, true)).filter(fromOne(size)),
    );
    const colours = [theme("live"), theme("holes")];
    context.globalAlpha = this.dots.length > 3000 ? 0.25 : 0.5;
    for (const dot of this.dots) {
      context.fillStyle = colours[Number(dot.kept)];
      context.beginPath();
      context.arc(...this.place(dot), 2 + Math.log10(dot.number) * 1.5, 0, 2 * Math.PI);
      context.fill();
    }
  }

  tip(x, y) {
    let [nearest, reach] = [null, 14];
    for (const dot of this.dots) {
      const [dotX, dotY] = this.place(dot);
      const distance = Math.hypot(dotX - x * this.width, dotY - y * this.height);
      if (distance < reach) [nearest, reach] = [dot, distance];
    }
    return nearest && {
      title: nearest.number > 1 ? `${plural(nearest.number, "allocation")}, such as` : "1 allocation",
      rows: [
        ["size", bytes(nearest.size)],
        ["lifetime", plural(nearest.life, "event") + (nearest.kept ? ", never freed" : "")],
        ["label", report.labels[nearest.label].text],
      ],
    };
  }
}

