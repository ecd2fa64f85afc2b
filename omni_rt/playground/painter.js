// The brush of the Edit tab. Gradio runs this once, with `element`, `props`, `trigger` and `watch` in scope.
// `props.value` holds two data URLs: `picture`, a reduced copy of the source, and `strokes`, if there are any.

const BRUSH_COLOUR = "#ff2d7899";
const canvas = element.querySelector("canvas");
const brushSize = element.querySelector("input");
const toolButtons = element.querySelectorAll("[data-tool]");

const picture = new Image();
const strokes = document.createElement("canvas");
const pen = strokes.getContext("2d");
let earlierStrokes = [];
let isErasing = false;
let lastPoint = null;

function render() {
  // The strokes are opaque, so that they do not darken where they cross. They are tinted only for show.
  const context = canvas.getContext("2d");
  context.globalCompositeOperation = "copy";
  context.drawImage(strokes, 0, 0);
  context.globalCompositeOperation = "source-in";
  context.fillStyle = BRUSH_COLOUR;
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.globalCompositeOperation = "destination-over";
  context.drawImage(picture, 0, 0);
}

async function load(image, url) {
  image.src = url;
  await image.decode();
  return image;
}

async function showValue() {
  const value = props.value;
  if (!value?.picture) return;
  if (!value.strokes) earlierStrokes = [];
  await load(picture, value.picture);
  const layer = value.strokes && (await load(new Image(), value.strokes));
  canvas.width = strokes.width = picture.width; // Setting a canvas's size also clears it.
  canvas.height = strokes.height = picture.height;
  canvas.style.setProperty("--aspect", picture.width / picture.height);
  if (layer) pen.drawImage(layer, 0, 0);
  render();
}

function saveStrokes() {
  earlierStrokes.push(props.value.strokes);
  props.value = { ...props.value, strokes: strokes.toDataURL() };
}

function paintTo(event) {
  const box = canvas.getBoundingClientRect();
  const scale = canvas.width / box.width;
  const point = [(event.clientX - box.left) * scale, (event.clientY - box.top) * scale];
  pen.globalCompositeOperation = isErasing ? "destination-out" : "source-over";
  pen.strokeStyle = pen.fillStyle = "white";
  pen.lineCap = "round";
  pen.lineWidth = brushSize.value * scale;
  pen.beginPath();
  pen.moveTo(...(lastPoint ?? point));
  pen.lineTo(...point);
  pen.stroke();
  // A tap makes a line of no length, which a canvas does not draw.
  pen.beginPath();
  pen.arc(...point, pen.lineWidth / 2, 0, 2 * Math.PI);
  pen.fill();
  lastPoint = point;
  render();
}

canvas.onpointerdown = (event) => {
  if (event.button !== 0) return;
  canvas.setPointerCapture(event.pointerId);
  paintTo(event);
};
canvas.onpointermove = (event) => lastPoint && paintTo(event);
canvas.onpointerup = canvas.onpointercancel = () => {
  if (lastPoint) saveStrokes();
  lastPoint = null;
};

for (const button of toolButtons) {
  button.onclick = () => {
    isErasing = button.dataset.tool === "eraser";
    toolButtons.forEach((other) => other.setAttribute("aria-pressed", other === button));
  };
}
element.querySelector("[data-action=undo]").onclick = () => {
  if (!earlierStrokes.length) return;
  props.value = { ...props.value, strokes: earlierStrokes.pop() };
  showValue();
};
element.querySelector("[data-action=clear]").onclick = () => {
  pen.clearRect(0, 0, strokes.width, strokes.height);
  saveStrokes();
  render();
};
element.querySelector("[data-action=remove]").onclick = () => trigger("clear");

watch("value", showValue);
showValue();
