// Added to a report by browser.rs. It uses the page as a person would, and notes what it saw.
{
  const seen = { drawn: "drawnMs" in document.body.dataset, text: document.body.innerText, canvases: {} };
  seen.injected = "injected" in window || document.querySelector("img") !== null;
  seen.requests = performance.getEntriesByType("resource").length;
  for (const canvas of [...document.querySelectorAll("canvas")].filter((canvas) => canvas.clientWidth)) {
    const box = canvas.getBoundingClientRect();
    const at = (x, y) => ({ clientX: box.left + x * box.width, clientY: box.top + y * box.height });
    const changes = (...events) => {
      const before = canvas.toDataURL();
      events.forEach((event) => canvas.dispatchEvent(event));
      return canvas.toDataURL() !== before;
    };
    const tips = new Set();
    for (let point = 0; point < 400; point++) {
      canvas.dispatchEvent(new PointerEvent("pointermove", at((point % 25) / 25, point / 400)));
      const tip = document.getElementById("tip");
      if (!tip.hidden) tips.add(tip.textContent);
    }
    const start = canvas.toDataURL();
    seen.canvases[canvas.id] = {
      tips: [...tips].join("\n"),
      zooms: changes(new WheelEvent("wheel", { deltaY: -300, ...at(0.5, 0.5) })),
      moves: changes(
        new PointerEvent("pointerdown", at(0.5, 0.5)),
        new PointerEvent("pointermove", { buttons: 1, ...at(0.4, 0.5) }),
      ),
      resets: changes(new MouseEvent("dblclick")) && canvas.toDataURL() === start,
    };
  }
  const picture = () => document.getElementById("map").toDataURL();
  const before = picture();
  document.querySelector("#runs button:last-child")?.click();
  seen.switches = picture() !== before;
  document.body.replaceChildren(`SEEN ${encodeURIComponent(JSON.stringify(seen))} `);
}
