// Help with forms. Each works without it, and the service checks all of this again.

const activity = document.getElementById("activity");

function refuseLargeFile(input) {
  const most = Number(input.dataset.mostBytes);
  const isLarge = input.files[0]?.size > most;
  input.setCustomValidity(isLarge ? `This file is over the limit of ${most.toLocaleString()} bytes.` : "");
  if (isLarge) input.reportValidity();
}

// A cap that the user has typed is theirs, and stays.
function suggestCap(offering) {
  const { maximumSpendUsd: cap, suggestedCap: suggested } = offering.form.elements;
  if (cap.value === suggested.value) cap.value = offering.dataset.cap;
  suggested.value = offering.dataset.cap;
}

function hasEnoughTicked(form) {
  const most = Number(form.dataset.mostTicked);
  const ticked = form.querySelectorAll(":checked").length;
  if (ticked >= 1 && ticked <= most) return true;
  const box = form.querySelector(ticked ? ":checked" : "[type=checkbox]");
  box.setCustomValidity(`Tick 1 to ${most} jobs to compare.`);
  box.reportValidity();
  form.addEventListener("change", () => box.setCustomValidity(""), { once: true });
  return false;
}

document.addEventListener("change", ({ target }) => {
  if (target.matches("[data-most-bytes]")) refuseLargeFile(target);
  if (target.matches("[data-cap]")) suggestCap(target);
});

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (form.dataset.mostTicked && !hasEnoughTicked(form)) event.preventDefault();
  activity.textContent = event.submitter?.dataset.busy ?? "";
});

// The second click of a double click would start an upload all over again.
document.addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.matches("[data-busy]")) event.preventDefault();
});

window.addEventListener("pageshow", () => (activity.textContent = ""));
