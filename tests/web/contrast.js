/** The lowest contrast of any text on the page, as WCAG measures it, and that text. */
() => {
  const pen = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const luminance = (colours) => {
    for (const colour of colours) Object.assign(pen, { fillStyle: colour }).fillRect(0, 0, 1, 1);
    const linear = (part) => (part <= 0.04045 ? part / 12.92 : ((part + 0.055) / 1.055) ** 2.4);
    const [red, green, blue] = [...pen.getImageData(0, 0, 1, 1).data].map((part) => linear(part / 255));
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05;
  };
  const behind = (element) => (element ? [...behind(element.parentElement), getComputedStyle(element).backgroundColor] : []);
  const texts = [...document.body.querySelectorAll("*")].filter(
    (element) => element.checkVisibility() && [...element.childNodes].some((node) => node.data?.trim()),
  );
  const contrast = (element) => {
    const ratio = luminance(behind(element)) / luminance([getComputedStyle(element).color]);
    return [Math.max(ratio, 1 / ratio), element.textContent];
  };
  return texts.map(contrast).sort(([a], [b]) => a - b)[0];
}
