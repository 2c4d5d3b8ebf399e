// The cost tab: bytes by rank, traffic between ranks, and the worst tensors.

import { rankBars, trafficMatrix } from "./charts.js";
import { button, dataTable, fill, html } from "./dom.js";
import { bytesCell } from "./format.js";

const NARROWEST_CHART = 260;
const WORDS = {
  load: { worst: "Worst tensors", note: "by the bytes that all ranks read", ratio: "Read ÷ needed" },
  save: { worst: "Heaviest tensors", note: "before and after deduplication", ratio: "Copies" },
  model: { worst: "Heaviest tensors", note: "over all ranks" },
};

export function createCosts(openTensor) {
  const element = html("div", { class: "pk-costs" });

  function show({ series, worst, traffic }, kind, ask) {
    const half = Math.floor((element.clientWidth - 24) / 2);
    const width = traffic && half >= NARROWEST_CHART ? half : element.clientWidth;
    const [bars, matrix] = [html("section"), html("section")];
    const everyRank = [0, series[0][1].length];
    const key = series.map(([name], place) =>
      html("span", { class: place < series.length - 1 ? "pk-key pk-pale" : "pk-key" }, name),
    );

    function draw(section, name, note, chart, zoomOut) {
      const hadFocus = section.contains(document.activeElement);
      section.style.width = `${width}px`;
      const heading = html(
        "div",
        { class: "pk-heading" },
        html("strong", null, name),
        note,
        html("span", { class: "pk-spacer" }),
        zoomOut && button("All ranks", zoomOut),
      );
      fill(section, heading, chart);
      if (hadFocus) chart[0].focus();
    }

    function drawBars(ranks) {
      draw(
        bars,
        "Bytes by rank",
        key,
        rankBars(series, ranks, width, drawBars),
        ranks !== everyRank && (() => drawBars(everyRank)),
      );
    }

    function drawTraffic(part) {
      const zoom = (within) =>
        ask("traffic", ...within).then(drawTraffic, (error) => fill(matrix.lastChild, error.message));
      draw(
        matrix,
        "Traffic",
        html("span", null, "bytes needed"),
        trafficMatrix(part, width, zoom),
        part !== traffic && (() => drawTraffic(traffic)),
      );
    }

    drawBars(everyRank);
    if (traffic) drawTraffic(traffic);
    fill(
      element,
      html("div", { class: "pk-charts" }, bars, traffic && matrix),
      worstTensors(series, worst, WORDS[kind], openTensor),
    );
  }

  return { element, show };
}

function worstTensors(series, worst, words, openTensor) {
  const largest = Math.max(...worst.flatMap((row) => row.bytes));
  const titles = [
    ...series.map(([name]) => name[0].toUpperCase() + name.slice(1)),
    ...(words.ratio ? [words.ratio] : []),
  ];
  const cells = ({ label, name, bytes }) => {
    const [least, most] = [Math.min(...bytes), Math.max(...bytes)];
    const meter = html(
      "span",
      { class: "pk-meter" },
      [least, most - least].map((part) => html("i", { style: `width:${(100 * part) / largest}%` })),
    );
    const link = button(label, () => openTensor(name), { class: "pk-link" });
    return [link, meter, ...bytes.map(bytesCell), ...(words.ratio ? [`${(most / least).toFixed(2)}×`] : [])];
  };
  return [
    html("div", { class: "pk-heading" }, html("strong", null, words.worst), html("span", null, words.note)),
    html(
      "div",
      { class: "pk-details" },
      dataTable(
        words.worst,
        [{ title: "Tensor" }, { title: "" }, ...titles.map((title) => ({ title, numeric: true }))],
        worst.map(cells),
      ),
    ),
  ];
}
