"use strict";
const form = document.getElementById("chooser");
const verdict = document.getElementById("verdict");
const cards = [...document.querySelectorAll("article")];
// wheelmill has chosen for every state of the form, as its doctor would.
const answers = JSON.parse(document.getElementById("answers").textContent);

function show(offers, gpu) {
  for (const card of cards) card.hidden = true;
  offers.forEach(([file, role], place) => {
    const card = document.getElementById(file);
    const support = JSON.parse(card.dataset.gpus)[gpu];
    const how = support?.level === "ptx" ? ", which compiles its PTX on first use" : "";
    card.hidden = false;
    card.classList.toggle("first", place === 0);
    card.querySelector(".role").textContent = role;
    card.querySelector(".driver").textContent =
      support?.driver ? `On this GPU: driver ${support.driver} or later${how}.` : "";
  });
}

function choose() {
  const values = ["package", "gpu", "cuda", "platform", "torch"].map((name) => form.elements[name].value);
  const answer = answers[values.join(" ")] ?? { verdict: "Every release is yanked.", offers: [] };
  verdict.textContent = answer.verdict;
  show(answer.offers, form.elements.gpu.value);
}

function showLinked() {
  const linked = cards.find((card) => `#${card.id}` === decodeURIComponent(location.hash));
  if (!linked) return;
  verdict.textContent = "";
  show([[linked.id, "Picked from the table"]], "");
  linked.scrollIntoView({ block: "nearest" });
}

async function copy(button) {
  const code = button.previousElementSibling;
  try {
    await navigator.clipboard.writeText(code.textContent);
    button.textContent = "Copied";
  } catch {
    // Browsers withhold the clipboard from plain HTTP.
    getSelection().selectAllChildren(code);
    button.textContent = "Selected";
  }
  setTimeout(() => { button.textContent = "Copy"; }, 1500);
}

const unknownSite = document.body.dataset.unknownSite;
if (unknownSite) {
  const here = new URL(".", location.href);
  here.username = here.password = "";
  // Nothing in the address may mean anything to a shell.
  const site = here.href.replace(/[!$&'()*;|]/g, (c) => `%${c.charCodeAt(0).toString(16)}`);
  for (const code of document.querySelectorAll(".command span, p code")) {
    code.textContent = code.textContent.replace(unknownSite, () => site);
  }
}
for (const button of document.querySelectorAll("button")) {
  button.hidden = false;
  button.addEventListener("click", () => copy(button));
}
document.body.classList.add("scripted");
form.hidden = false;
form.addEventListener("change", () => {
  history.replaceState(null, "", location.pathname + location.search);
  choose();
});
addEventListener("hashchange", showLinked);
choose();
showLinked();
