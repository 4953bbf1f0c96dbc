// The report's replay dialog. Each replay is gzipped JSON, which is decompressed when it is opened.

const getElement = (id) => document.getElementById(id);
const episodes = JSON.parse(getElement("data").textContent);
const slider = getElement("slider");
let replay;

async function decompressReplay(base64Text) {
  const bytes = Uint8Array.from(atob(base64Text), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

function formatVerdict({ ending, failure, figures: metrics }) {
  if (!metrics) return failure;
  const { sr, steps, score, missed, wrong, duplicates } = metrics;
  const detail = missed === null ? `score ${score}` : `${missed} missed, ${wrong} wrong, ${duplicates} duplicated`;
  return `${sr ? "Passed" : "Failed"}: ended as ${ending} after ${steps} steps, with ${detail}.`;
}

async function openReplay(key) {
  const episode = episodes[key];
  replay = await decompressReplay(episode.replay);
  getElement("title").textContent = `${episode.task} · seed ${episode.seed} · ${episode.condition}`;
  getElement("goal").textContent = replay.goal;
  getElement("verdict").textContent = formatVerdict(episode);
  slider.max = replay.frames.length - 1;
  getElement("replay").showModal();
  showFrame(0);
}

function showScreen({ tree, image, screen, action = {} }) {
  if (!tree) {
    const imageElement =
      image === undefined
        ? ""
        : createElement("img", { alt: "", src: `data:image/webp;base64,${replay.images[image]}` });
    return getElement("screen").replaceChildren(imageElement, screen ? createElement("pre", {}, screen) : "");
  }
  const phone = createElement("div");
  getElement("screen").replaceChildren(phone);
  drawPhone(phone, tree);
  phone.querySelector(`[data-index="${Number(action.index)}"]`)?.classList.add("target");
  const { x, y } = action;
  if (x !== undefined)
    phone.append(positionElement(createElement("div", { class: "point" }), [x - 28, y - 28, x + 28, y + 28]));
}

function showFrame(step) {
  slider.value = step;
  const frameIndex = slider.valueAsNumber;
  const frame = replay.frames[frameIndex];
  const lastIndex = replay.frames.length - 1;
  getElement("position").textContent = frameIndex < lastIndex ? `Step ${frameIndex + 1} of ${lastIndex}` : "The end";
  const parts = (frame.reply ?? "The episode has ended.").split(
    /(<(?:task_memory|notes)>[^]*<\/(?:task_memory|notes)>)/,
  );
  getElement("reply").replaceChildren(
    ...parts.map((part, partIndex) => (partIndex % 2 ? createElement("mark", {}, part) : part)),
  );
  getElement("message").textContent = frame.message ?? "";
  getElement("memory").textContent = frame.memory === undefined ? "Memory is off." : frame.memory || "Empty.";
  showScreen(frame);
}

getElement("episodes").addEventListener("click", ({ target }) => target.dataset.key && openReplay(target.dataset.key));
slider.addEventListener("input", () => showFrame(slider.valueAsNumber));
getElement("previous").addEventListener("click", () => showFrame(slider.valueAsNumber - 1));
getElement("next").addEventListener("click", () => showFrame(slider.valueAsNumber + 1));
getElement("close").addEventListener("click", () => getElement("replay").close());
