// The interactive page. Requests are synchronous, so a click handler returns only after the screen
// is updated, and an agent never reads a stale screen.

const phone = document.getElementById("phone");
let state;

function sendRequest(body) {
  const request = new XMLHttpRequest();
  try {
    request.open(body ? "POST" : "GET", "state", false);
    request.setRequestHeader("Content-Type", "application/json");
    request.send(body && JSON.stringify(body));
    state = JSON.parse(request.responseText);
  } catch {
    state = { ...state, message: request.responseText || "The phone is no longer being served." };
  }
  document.getElementById("goal").textContent = state.goal ?? "";
  document.getElementById("message").textContent = state.message ?? "";
  if (state.tree) drawPhone(phone, state.tree, performAction);
  phone.querySelector(".field.selected input")?.focus();
}

// Send form text that was typed without Enter before `action`, since a real phone would keep it.
function performAction(action) {
  const pendingInputs = [...phone.querySelectorAll("[data-form-field] input")]
    .filter((input) => input.value !== input.defaultValue)
    .map((input) => ({
      action_type: "input_text",
      index: Number(input.closest("[data-index]").dataset.index),
      text: input.value,
      clear_text: true,
    }))
    .filter((inputAction) => inputAction.index !== action.index);
  sendRequest({ screen: state.screen, actions: [...pendingInputs, action] });
}

const scrollList = (direction) => performAction({ action_type: "scroll", direction });
for (const direction of ["up", "down"]) {
  document.getElementById(direction).addEventListener("click", () => scrollList(direction));
}
document.addEventListener("keydown", (event) => {
  const direction = { PageUp: "up", PageDown: "down" }[event.key];
  if (direction) scrollList(direction);
});

// Debounce wheel events, so that one burst scrolls by one page.
let lastWheelTimestamp = -Infinity;
document.addEventListener("wheel", (event) => {
  if (event.deltaY && event.timeStamp - lastWheelTimestamp > 150) scrollList(event.deltaY > 0 ? "down" : "up");
  lastWheelTimestamp = event.timeStamp;
});

document.getElementById("answer").addEventListener("submit", (event) => {
  event.preventDefault();
  performAction({ action_type: "answer", text: event.target.elements.text.value });
});
sendRequest();
