// Renders a widget tree as HTML controls. Text is inserted only as text nodes, never as markup.

function createElement(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.filter(Boolean));
  return element;
}

function positionElement(element, [left, top, right, bottom]) {
  Object.assign(element.style, {
    left: `${left / 7.2}%`,
    top: `${top / 16}%`,
    width: `${(right - left) / 7.2}%`,
    height: `${(bottom - top) / 16}%`,
  });
  element.classList.add("positioned");
  return element;
}

// `onAction` receives AndroidWorld's actions. If it is omitted, the phone is read-only.
function drawPhone(phone, tree, onAction) {
  const createIcon = (glyph, className = "") =>
    createElement("i", { "data-glyph": glyph, class: className, "aria-hidden": true });
  const getAppGlyph = (app) => (Object.hasOwn(ICONS.APPS, app) ? ICONS.APPS[app] : ICONS.OTHER_APP);
  const createCaption = (text) => text && createElement("small", {}, text);
  const createLine = (text) => createElement("span", {}, text || " ");
  const createTextBlock = (...lines) => createElement("span", { class: "text-block" }, ...lines);
  const createButton = (attributes, ...children) =>
    createElement("button", { type: "button", ...attributes }, ...children);
  const createInput = (widget, placeholder) =>
    createElement("input", {
      "aria-label": widget.text,
      value: widget.value,
      placeholder,
      maxlength: 300,
      autocomplete: "off",
    });

  const renderers = {
    title: (widget) => createElement("h1", {}, createTextBlock(createCaption(widget.value), createLine(widget.text))),
    button: (widget) => {
      const isInAppBar = widget.bounds[1] < 176;
      const content =
        isInAppBar && widget.text === "Back" ? createIcon(ICONS.BACK) : createTextBlock(createLine(widget.text));
      return createButton({ class: isInAppBar ? "in-bar" : "", "aria-label": widget.text }, content);
    },
    tab: (widget) => createButton({ role: "tab", "aria-selected": Boolean(widget.state) }, widget.text),
    search: (widget) => createElement("label", {}, createIcon(ICONS.SEARCH), createInput(widget, widget.text)),
    row: (widget) => {
      const glyph = { enter: ICONS.FOLDER, pick: ICONS.OPTION }[widget.tap?.[0]] ?? getAppGlyph(tree.app);
      const cells = widget.value
        .split(" | ")
        .filter((cell) => cell.trim())
        .join(" · ");
      return createButton(
        {},
        createIcon(glyph, "icon-circle"),
        createTextBlock(createLine(widget.text), createCaption(cells)),
      );
    },
    text: (widget) => createElement("div", {}, createTextBlock(createCaption(widget.text), createLine(widget.value))),
    field: (widget) =>
      widget.bounds[3] - widget.bounds[1] < 100
        ? createElement(
            "div",
            { class: "composer" },
            createInput(widget, widget.text),
            createButton({ "aria-label": "Send" }, createIcon(ICONS.SEND)),
          )
        : createElement(
            "label",
            { "data-form-field": "" },
            createTextBlock(createCaption(widget.text), createInput(widget, widget.hint)),
          ),
    choice: (widget) =>
      createButton(
        {},
        createTextBlock(createCaption(widget.text), createLine(widget.value)),
        createIcon(ICONS.DROP_DOWN),
      ),
    switch: (widget) =>
      createButton(
        { role: "switch", "aria-checked": widget.value === "on", "aria-label": widget.text },
        createTextBlock(createLine(widget.text)),
        createCaption(widget.state && "Edited"),
        createElement("span", { class: "track" }),
      ),
    picture: (widget) =>
      createElement(
        "div",
        { role: "img", "aria-label": `${widget.text}: ${widget.value}` },
        createTextBlock(createLine(widget.value)),
      ),
    icon: (widget) => {
      const circle = createIcon(getAppGlyph(widget.text), "icon-circle");
      circle.style.color = widget.color;
      return createButton({}, circle, createLine(widget.text));
    },
    label: (widget) => createElement("div", {}, createTextBlock(createLine(widget.text))),
    toast: (widget) => createElement("div", { role: "status" }, createTextBlock(createLine(widget.text))),
    dialog: (widget) =>
      createElement(
        "div",
        { role: "alertdialog", "aria-label": widget.text },
        createTextBlock(createLine(widget.text), createCaption(widget.value)),
      ),
  };

  const renderWidget = (widget) => {
    const element = positionElement(renderers[widget.kind](widget), widget.bounds);
    element.classList.add(widget.kind, widget.state || widget.kind);
    return element;
  };

  const attachHandlers = (element, index) => {
    element.dataset.index = index;
    const textBox = element.querySelector("input");
    if (!onAction) return element;
    if (textBox) {
      const submitText = () => onAction({ action_type: "input_text", index, text: textBox.value, clear_text: true });
      textBox.addEventListener("keydown", (event) => event.key === "Enter" && !event.isComposing && submitText());
      element.querySelector("button")?.addEventListener("click", submitText);
    } else if (element.tagName === "BUTTON") {
      element.addEventListener("click", () => onAction({ action_type: "click", index }));
    }
    return element;
  };

  const createSystemButton = (label, action_type, columnIndex, content) => {
    const element = label
      ? createButton({ class: "system", "aria-label": label }, content)
      : createElement("div", { class: "system" }, content);
    if (onAction && label) element.addEventListener("click", () => onAction({ action_type }));
    return positionElement(element, [240 * columnIndex, 1544, 240 * (columnIndex + 1), 1600]);
  };

  const statusIcons = [ICONS.WIFI, ICONS.SIGNAL, ICONS.BATTERY].map((glyph) => createIcon(glyph));
  phone.className = tree.app === "Home" ? "phone home" : "phone";
  phone.style.setProperty("--color", tree.color);
  phone.inert = !onAction;
  phone.replaceChildren(
    positionElement(createElement("div", { class: "bar" }), [0, 0, 720, 176]),
    positionElement(
      createElement("div", { class: "status", "aria-hidden": true }, createTextBlock("9:30"), ...statusIcons),
      [0, 0, 720, 56],
    ),
    tree.behind.length
      ? createElement(
          "div",
          { class: "background-page", inert: "", "aria-hidden": true },
          ...tree.behind.map(renderWidget),
        )
      : "",
    ...tree.widgets.map(renderWidget).map(attachHandlers),
    createSystemButton("System back", "navigate_back", 0, createIcon(ICONS.SYSTEM_BACK)),
    createSystemButton("System home", "navigate_home", 1, createElement("b")),
    createSystemButton("", "", 2, createElement("b", { class: "square" })),
  );
  for (const text of phone.querySelectorAll(".text-block")) {
    const availableHeight = text.parentElement.clientHeight;
    for (let size = 95; size > 25 && text.scrollHeight > availableHeight; size -= 5) text.style.fontSize = `${size}%`;
  }
}
