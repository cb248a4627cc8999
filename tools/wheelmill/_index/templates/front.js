"use strict";
const fields = Object.fromEntries([...document.querySelectorAll("select")].map((s) => [s.name, s]));
const verdict = document.getElementById("verdict");
const outcome = document.getElementById("outcome");
const cards = [...document.querySelectorAll("article")];
// For each package, wheelmill has chosen for every state of the form, as its doctor would.
const forms = JSON.parse(document.getElementById("forms").textContent);
let current;
let isCudaChosen = false;

function showOnly(selector, isShown) {
  for (const element of document.querySelectorAll(selector)) element.hidden = !isShown(element.dataset);
}

function openPackage(name) {
  current = forms[name];
  showOnly("[data-package]", (data) => data.package === name);
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.dataset.name === name ? "true" : null;
  }
  for (const [question, options] of Object.entries(current.options)) {
    const select = fields[question];
    const chosen = select.value;
    select.replaceChildren(...options.map(([value, title]) => new Option(title, value, false, value === chosen)));
    select.parentElement.hidden = options[0][0] === "";
  }
  // A question stands above the one command only if that depends on it.
  if (current.pinsCuda) fields.python.parentElement.after(fields.cuda.parentElement);
  else fields.gpu.parentElement.after(fields.cuda.parentElement);
  choose();
}

// Until the user chooses a CUDA version, it follows the torch.
function suggestCuda() {
  const usual = current.usualCuda[fields.torch.value];
  if (usual && !isCudaChosen) fields.cuda.value = usual;
}

function narrowTable() {
  const torch = fields.torch.value;
  const python = fields.python.value;
  showOnly("tbody tr", (row) =>
    (!row.torch || row.torch.split(" ").includes(torch)) && (!python || row.pythons.split(" ").includes(python)));
  const words = [torch && `torch ${torch}`, python && `Python ${python}`].filter(Boolean).join(" and ");
  for (const note of document.querySelectorAll(".narrowed")) note.textContent = words && `for ${words}`;
}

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
  suggestCuda();
  const place = ["torch", "python", "platform", "gpu", "cuda"]
    .reduce((sum, name) => sum * fields[name].length + fields[name].selectedIndex, 0);
  const answer = current.answers[current.places[place]];
  showOnly(".auto", (data) => data.pin === answer.auto);
  document.querySelector("#exact h2").hidden = !answer.auto;
  verdict.textContent = answer.verdict;
  outcome.textContent = answer.outcome ?? "";
  show(answer.offers, fields.gpu.value);
  narrowTable();
}

function showLinked() {
  const target = decodeURIComponent(location.hash.slice(1));
  const linked = cards.find((card) => card.id === target);
  const name = linked?.dataset.owner ?? target.replace(/\/$/, "");
  if (Object.hasOwn(forms, name)) openPackage(name);
  if (!linked) return;
  verdict.textContent = outcome.textContent = "";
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
// With a script, a package's link opens it in place, and does not jump to its table.
for (const heading of document.querySelectorAll("#wheels h2")) heading.removeAttribute("id");
for (const form of document.forms) {
  form.hidden = false;
  form.addEventListener("change", (event) => {
    isCudaChosen ||= event.target === fields.cuda;
    const linked = cards.find((card) => `#${card.id}` === decodeURIComponent(location.hash));
    if (linked) history.replaceState(null, "", `#${linked.dataset.owner}/`);
    choose();
  });
}
addEventListener("hashchange", showLinked);
openPackage(Object.keys(forms)[0]);
showLinked();
