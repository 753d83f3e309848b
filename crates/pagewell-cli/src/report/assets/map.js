// Every page at one moment, laid end to end and wrapped like text.

const MAP_ROWS = 9;

class PageMap extends Plot {
  constructor(canvas) {
    super(canvas, { left: 80, right: 0, top: 0, bottom: 0 });
    this.highlight = null;
  }

  load(moment) {
    let end = 0;
    this.pools = moment.pools;
    this.cells = moment.cells.map(([split, allocations, label, pages, pageSize, pool, stream]) => ({
      split, allocations, label, pages, pageSize, pool, stream, start: end, end: (end += sum(split)),
    }));
    this.extent = new Range(0, end, Math.max(1, end / 4096));
  }

  ranges(x, y) { return [[this.extent, (Math.floor(y * MAP_ROWS) + x) / MAP_ROWS]]; }

  paint(context) {
    const { width, extent } = this;
    const pitch = this.height / MAP_ROWS;
    const along = (byte) => clamp(extent.fraction(byte), 0, 1) * MAP_ROWS;
    const fill = (from, to) => {
      for (let row = Math.floor(along(from)); row < along(to); row++) {
        const [left, right] = [Math.max(along(from) - row, 0), Math.min(along(to) - row, 1)];
        const pixel = Math.round(left * width);
        context.fillRect(pixel, row * pitch + 2, Math.round(right * width) - pixel, pitch - 4);
      }
    };
    const colours = PARTS.map(theme);
    const shades = [theme("live"), theme("live-other")];
    const cells = this.cells.filter((cell) => cell.end > extent.from && cell.start < extent.to);
    for (const cell of cells) {
      const faded = this.highlight !== null && !(cell.allocations && cell.label === this.highlight);
      context.globalAlpha = faded ? 0.2 : 1;
      // Neighbours alternate, so that one allocation can be told from the next.
      colours[0] = shades[(cell.shade ??= this.nextShade())];
      let start = cell.start;
      cell.split.forEach((size, part) => {
        context.fillStyle = colours[part];
        if (size) fill(start, (start += size));
      });
    }
    context.globalAlpha = 1;
    context.fillStyle = theme("ink");
    const wide = (cell) => (cell.pageSize / extent.span) * MAP_ROWS * width >= 4;
    for (const cell of cells.filter((cell) => cell.pages && cell.start >= extent.from && wide(cell))) {
      const at = along(cell.start);
      context.fillRect(Math.round((at % 1) * width), Math.floor(at) * pitch + 1, 1, pitch - 2);
    }
    Object.assign(context, { fillStyle: theme("muted"), textAlign: "right", textBaseline: "middle" });
    for (let row = 0; row < MAP_ROWS && cells.length; row++) {
      context.fillText(bytes(extent.at(row / MAP_ROWS)), -8, (row + 0.5) * pitch);
    }
  }

  nextShade() { return (this.shade = 1 - (this.shade ?? 1)); }

  tip(x, y) {
    const byte = this.extent.at(this.ranges(x, y)[0][1]);
    const cell = this.cells.find((cell) => cell.end > byte);
    if (!cell) return null;
    const rows = PARTS.flatMap((part, at) => (cell.split[at] ? [[keyed(theme(part), part), bytes(cell.split[at])]] : []));
    if (!cell.pageSize) return { title: "pages on their way back to the driver", rows };
    const label = report.labels[cell.label].text;
    if (cell.allocations > 1) rows.push(["largest", label]);
    rows.push(cell.pages > 1 ? ["pages", count(cell.pages)] : ["page", bytes(cell.pageSize)]);
    rows.push(["pool", this.pools[cell.pool]?.name ?? `number ${cell.pool}`], ["stream", `${cell.stream}`]);
    return { title: ["free", label][cell.allocations] ?? plural(cell.allocations, "small allocation"), rows };
  }
}

