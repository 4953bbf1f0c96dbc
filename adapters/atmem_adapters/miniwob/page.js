// Runs in a MiniWoB page: starts its episode, lists the visible elements, and scrolls.
(seed) => {
  const CONTROL_SELECTOR = "a, button, input, select, textarea, img, option, [onclick], [contenteditable]";

  // Return the center of the element's visible part, or null if it is not visible.
  const getVisibleCenter = (element) => {
    for (const box of element.getClientRects()) {
      let { left, top, right, bottom } = box;
      const clipTo = (bounds) => {
        [left, top] = [Math.max(left, bounds.left), Math.max(top, bounds.top)];
        [right, bottom] = [Math.min(right, bounds.right), Math.min(bottom, bounds.bottom)];
      };
      clipTo({ left: 0, top: 0, right: innerWidth, bottom: innerHeight });
      for (let parent = element.parentElement; parent !== document.body; parent = parent.parentElement) {
        if (getComputedStyle(parent).overflow !== "visible") clipTo(parent.getBoundingClientRect());
      }
      const [x, y] = [(left + right) / 2, (top + bottom) / 2];
      const isVisible = right - left >= 2 && bottom - top >= 2;
      if (isVisible && element.contains(document.elementFromPoint(x, y))) return [x, y];
    }
    return null;
  };

  const getOwnText = (element) =>
    [...element.childNodes]
      .filter((node) => node.nodeType === Node.TEXT_NODE)
      .map((node) => node.textContent)
      .join(" ")
      .replace(/\s+/g, " ")
      .trim();

  const describeElement = (element) => {
    const tag = element.tagName.toLowerCase();
    const parts = [[tag === "input" ? `input:${element.type}` : tag, ...element.classList].join(".")];
    const label = getOwnText(element) || element.getAttribute("alt") || element.placeholder;
    if (label && tag !== "textarea") parts.push(JSON.stringify(label));
    if (element.matches("[type=checkbox], [type=radio]")) {
      parts.push(element.checked ? "checked" : "unchecked");
    } else if (element.matches("input, textarea, select")) {
      parts.push(`value=${JSON.stringify(element.value)}`);
    }
    if (element.selected) parts.push("selected");
    if (tag === "select") parts.push(`options=${JSON.stringify([...element.options].map((o) => o.text))}`);
    if (element.disabled) parts.push("disabled");
    return parts.join(" ");
  };

  const isScrollable = (element) =>
    /auto|scroll/.test(getComputedStyle(element).overflowY) &&
    element.scrollHeight > element.clientHeight + 1;

  const listElements = () =>
    [...document.body.querySelectorAll("*")].filter((e) => !e.closest("#query, #reward-display"));

  const findMainScroller = () =>
    listElements()
      .filter((element) => isScrollable(element) && getVisibleCenter(element))
      .sort((a, b) => b.clientHeight - a.clientHeight)[0] ?? document.scrollingElement;

  window.atmem = {
    readScreen() {
      if (WOB_DONE_GLOBAL) return null;
      const elements = listElements()
        .filter((e) => e.matches(CONTROL_SELECTOR) || getOwnText(e) || !e.children.length)
        .map((e) => ({ text: describeElement(e), center: getVisibleCenter(e) }))
        .filter(({ center }) => center);
      const { scrollTop, scrollHeight, clientHeight } = findMainScroller();
      return { elements, above: scrollTop > 0, below: scrollTop + clientHeight < scrollHeight - 1 };
    },

    // Scroll by half a screen, so that a partly visible row becomes fully visible.
    scrollElement([point, x, y]) {
      let element = point && document.elementFromPoint(...point);
      while (element && !isScrollable(element)) element = element.parentElement;
      element ??= findMainScroller();
      const previousOffset = [element.scrollLeft, element.scrollTop].join();
      element.scrollBy((x * element.clientWidth) / 2, (y * element.clientHeight) / 2);
      return previousOffset !== [element.scrollLeft, element.scrollTop].join();
    },

    // A native drop-down opens outside the page, so typing an option's text selects it.
    selectOption([point, text]) {
      const select = point ? document.elementFromPoint(...point) : document.activeElement;
      if (!(select instanceof HTMLSelectElement)) return null;
      const option = [...select.options].find((o) => o.text.trim() === text.trim());
      if (!option) return false;
      option.selected = true;
      select.dispatchEvent(new Event("change", { bubbles: true }));
      return true;
    },
  };

  core.EPISODE_MAX_TIME = 2 ** 31 - 1; // The maximum timer delay. The step limit applies instead.
  Math.seedrandom(seed);
  core.startEpisodeReal();
  document.getElementById("reward-display").style.display = "none";
  document.getElementById("click-canvas")?.remove();
  const goal = core.getUtterance();
  return goal.utterance ?? goal;
};
