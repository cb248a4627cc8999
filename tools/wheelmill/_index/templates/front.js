// The address holds the choice, and all that the page shows follows from it.

const byId = (id) => document.getElementById(id);
const fields = Object.fromEntries([...byId("machine").querySelectorAll("[name]")].map((field) => [field.name, field]));
const TOOLS = { pip: "pip", uv: "uv", uv_add: "uv project" };
const NAMES = { gpu: "GPU", driver: "driver", platform: "platform", python: "Python", torch: "torch", cuda: "torch's CUDA", glibc: "glibc" };
const KEYS = ["package", ...Object.keys(NAMES), "tool", "release", "wheel"];
const HINTS = {
  gpu: "Give its compute capability, such as 8.6. The line above prints it.",
  torch: "Write one like 2.10.0, or none.",
};
const ROWS = 30;
const platformTitle = (value) => site.options.platform.find((option) => option[0] === value)[1];
let showsAllRows = false;
let typingIn;
// What the next address starts from: the choice, less what no field could mend.
let kept = {};

// Text goes in as text, never as markup.
function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.flat().filter(Boolean));
  return element;
}

const paragraph = (className, ...children) => make("p", { className }, ...children);
const listOf = (words, type) => new Intl.ListFormat("en-GB", { type }).format(words);

function readAddress() {
  const hash = location.hash.slice(1);
  if (hash.includes("=")) return Object.fromEntries([...new URLSearchParams(hash)].filter(([, value]) => value));
  // Earlier pages linked to #NAME/ and #FILE.
  const target = new URLSearchParams(`x=${hash.replaceAll("+", "%2B")}`).get("x");
  if (!target || byId(target)) return {};
  return target.endsWith(".whl") ? { wheel: target } : { package: target.replace(/\/$/, "") };
}

function addressWith(changes) {
  const choice = { ...kept, ...changes };
  return `#${new URLSearchParams(KEYS.filter((key) => choice[key]).map((key) => [key, choice[key]]))}`;
}

function go(changes, { replaces = false } = {}) {
  const address = addressWith(changes);
  if (address !== (location.hash || "#")) history[replaces ? "replaceState" : "pushState"](null, "", address);
  render();
}

const linkTo = (changes, ...children) => make("a", { href: addressWith(changes) }, ...children);

function understand(choice) {
  const problems = Object.keys(choice).filter((key) => !KEYS.includes(key)).map((key) => `The address has “${key}”, which means nothing here.`);
  const findWheel = (each) => each.releases.flatMap((release) => release.wheels).find((wheel) => wheel.file === choice.wheel);
  let project = site.packages.length === 1 ? site.packages[0] : choice.wheel && site.packages.find(findWheel);
  if (choice.package) {
    project = site.packages.find(({ name }) => name === choice.package.toLowerCase().replace(/[-_.]+/g, "-"));
    if (!project) problems.push(`This site has no package “${choice.package}”.`);
  }
  const picked = project && choice.wheel && findWheel(project);
  if (choice.wheel && !picked) problems.push(`${project?.name ?? "This site"} has no wheel “${choice.wheel}”.`);
  const release = project?.releases.find(({ version }) => version === choice.release);
  if (project && choice.release && !release) problems.push(`${project.name} has no release “${choice.release}”.`);
  const tool = Object.hasOwn(TOOLS, choice.tool) ? choice.tool : "pip";
  if (choice.tool && choice.tool !== tool) problems.push(`The page has no command for “${choice.tool}”.`);

  const machine = {};
  const texts = { ...choice, cuda: choice.cuda ?? cudaInLabel(choice.torch ?? "") };
  for (const [question, read] of Object.entries(READERS)) {
    if (!texts[question]) continue;
    machine[question] = read(texts[question].trim());
    if (!machine[question] && typingIn !== fields[question]) {
      problems.push(`The page does not know the ${NAMES[question]} “${texts[question]}”. ${HINTS[question] ?? "Choose again."}`);
    }
  }
  const asksTorch = Boolean(choice.torch) || (project ? project.asksTorch : site.packages.some((each) => each.asksTorch));
  const isAsked = {
    gpu: true, driver: machine.gpu !== NO_GPU, platform: true, python: true, torch: asksTorch,
    cuda: asksTorch && machine.torch !== "none", glibc: Boolean(machine.glibc),
  };
  // No tree reads these as the machine stands. They keep a remedy from counting on what it lacks.
  if (!isAsked.driver) machine.driver = "0";
  if (!isAsked.torch) machine.torch = "none";
  if (!isAsked.cuda) machine.cuda = "cpu";
  const open = Object.keys(NAMES).filter((question) => isAsked[question] && !machine[question]);
  return { choice, problems, project, picked, release, tool, machine, isAsked, open };
}

function fillSelect(select, options, value, title = value) {
  const all = !value || options.some((option) => option[0] === value) ? options : [[value, title], ...options];
  select.replaceChildren(new Option("Choose…", ""), ...all.map(([each, text]) => new Option(text, each)));
  select.value = value ?? "";
}

function driverOptions() {
  const steps = site.options.driver;
  const title = (step, next) => (!next ? `${step} or later` : next - step > 1 ? `${step} to ${next - 1}` : step);
  return [[String(steps[0] - 1), `Before ${steps[0]}`], ...steps.map((step, i) => [step, title(step, steps[i + 1])])];
}

function renderForm({ choice, project, machine, isAsked }) {
  const pythonTitle = (python) => (python.endsWith("t") ? `${python} (free-threaded)` : python);
  const cudas = [...site.options.cuda.map((cuda) => [cuda, `CUDA ${cuda}`]), ["cpu", "No CUDA"]];
  const given = (question) => (isAsked[question] ? machine[question] : undefined);
  fillSelect(fields.package, site.packages.map(({ name, version }) => [name, `${name} ${version ?? "(yanked)"}`]), project?.name);
  fillSelect(fields.driver, driverOptions(), given("driver"));
  fillSelect(fields.platform, site.options.platform, machine.platform);
  fillSelect(fields.python, site.options.python.map((python) => [python, pythonTitle(python)]), machine.python);
  fillSelect(fields.cuda, cudas, given("cuda"), `CUDA ${machine.cuda}`);
  fillSelect(fields.glibc, site.options.glibc.map((glibc) => [glibc, glibc]), machine.glibc);
  for (const name of ["gpu", "torch"]) if (fields[name] !== typingIn) fields[name].value = choice[name] ?? "";
  for (const [name, is] of Object.entries(isAsked)) fields[name].closest("label").hidden = !is;
  byId("package").hidden = site.packages.length === 1 && Boolean(project);
  byId("summary").textContent = site.packages.length > 1 && project ? project.summary : "";
  if (typingIn !== fields.torch) {
    byId("torches").replaceChildren(new Option("Not installed", "none"), ...(project?.torches ?? []).map((torch) => new Option("", torch)));
  }
  for (const list of document.querySelectorAll("#releases details")) {
    list.hidden = Boolean(project) && list.dataset.package !== project.name;
    list.open = list.dataset.package === project?.name;
  }
}

// The sentences of one kind in a wheel's leaves, with this machine's answers in them.
function sentences({ wheel, leaves }, machine, kind) {
  const build = machine.cuda === "cpu" ? "no CUDA" : `CUDA ${machine.cuda}`;
  const words = {
    ...machine,
    torch: machine.cuda ? `${machine.torch} (${build})` : machine.torch,
    needs: wheel.build.about.torch,
    torchFirst: leaves.find((leaf) => leaf.torchFirst)?.torchFirst,
  };
  return [...new Set(leaves.flatMap((leaf) => (leaf[kind] ?? []).map((text) =>
    text.replace(/\{(\w+)\}/g, (_, name) => (name === "gpu" ? `${leaf.gpu.name} (${leaf.gpu.capability})` : words[name])))))];
}

function whyNot(judged, machine) {
  const reasons = sentences(judged, machine, judged.fits ? "stops" : "fails");
  return reasons.length ? reasons : ["It has no code for your GPU, and leaves that unused."];
}

function whatWouldFit(releases, { project, machine }) {
  const versions = (values) => listOf(values.toSorted(compareVersions), "disjunction");
  const options = {
    platform: site.options.platform.map(([value]) => value).filter((value) => value !== "other"),
    python: site.options.python,
    torch: project.torches,
    cuda: site.options.cuda,
    glibc: machine.glibc ? site.options.glibc.toSorted(compareVersions) : [],
    driver: site.options.driver,
    gpu: site.columns.filter(([capability]) => capability).map(([capability, name]) => [{ name, capability }]),
  };
  const wordings = {
    platform: (values) => listOf(values.map(platformTitle), "disjunction"),
    python: (values) => `Python ${versions(values)}`,
    torch: (values) => `torch ${versions(values)}`,
    cuda: (values) => `a torch built for CUDA ${versions(values)}`,
    glibc: ([oldest]) => `glibc ${oldest} or later`,
    driver: ([oldest]) => `driver ${oldest} or later`,
    gpu: (values) => `a GPU like the ${listOf(values.map(([gpu]) => gpu.name), "disjunction")}`,
  };
  // Those that are easiest to make go first.
  const effort = (change) => change.reduce((sum, [question]) => sum + 2 ** ["torch", "cuda", "python", "driver", "glibc", "platform", "gpu"].indexOf(question), 0);
  return remedies(releases, machine, options).sort((a, b) => effort(a) - effort(b)).slice(0, 4).map((change) =>
    change.map(([question, values]) => wordings[question](values)).join(", and ").replace(/(torch \S+), and a torch/, "$1"));
}

function withSite(text) {
  const unknown = document.body.dataset.unknownSite;
  if (!unknown) return text;
  const here = new URL(".", location.href);
  here.username = here.password = "";
  // Nothing in the address may mean anything to a shell.
  return text.replace(unknown, () => here.href.replace(/[!$&'()*;|]/g, (c) => `%${c.charCodeAt(0).toString(16)}`));
}

function commandOf({ wheel, pin }, tool) {
  return wheel.build.commands[tool].flatMap((word) => (word === '"{pin}"' ? (pin ? `"${pin}"` : []) : withSite(word)));
}

const yankOf = (wheel) => `Yanked${wheel.build.yanked ? `: ${wheel.build.yanked}` : ""}`;

function card(judged, state, heading, warnings) {
  const { wheel, wheel: { build, system } } = judged;
  const { machine, tool } = state;
  const words = commandOf(judged, tool).flatMap((word) => [" ", make("span", {}, word)]).slice(1);
  const notes = [
    ...sentences(judged, machine, "notes").filter((text) => !warnings.some((warning) => warning.includes(text))),
    judged.pin && `“${judged.pin}” keeps the installer from taking the latest torch, which would not run here.`,
    build.about.sharesVersion && tool === "pip" && "To change between default and pure, uninstall first: pip takes them for the same wheel.",
  ];
  const tabs = Object.entries(TOOLS).map(([name, title]) =>
    make("button", { type: "button", value: name, ariaPressed: String(name === tool) }, title));
  const href = `${build.folder}/${build.last ?? encodeURIComponent(wheel.file)}`;
  return make("article", { className: warnings.length ? "doubtful" : "fitting" },
    make("h2", {}, heading),
    warnings.map((text) => paragraph("warning", text)),
    make("div", { className: "tools", role: "group", ariaLabel: "Installer" }, tabs),
    make("div", { className: "command" }, make("code", {}, words), make("button", { type: "button", className: "copy", ariaLabel: "Copy the command" }, "Copy")),
    notes.filter(Boolean).map((text) => paragraph("note", text)),
    paragraph("muted", `${build.index} · ${system.platform} · ${wheel.sizeText} · `, make("a", { href, className: "download" }, "Download"),
      system.glibc && !machine.glibc && ` · Needs glibc ${system.glibc} or later.`));
}

function pickedCard(state, advice) {
  const { picked, machine, open, project } = state;
  const judged = judge(picked, leavesFor(machine)(picked));
  const warnings = [
    isYanked(picked) && yankOf(picked),
    ...(judged.serves ? [] : whyNot(judged, machine).map((text, i) => (i || judged.fits ? text : `This wheel will not run on your machine. ${text}`))),
    open.length && `Not checked against your ${listOf(open.map((question) => NAMES[question]))}.`,
  ];
  const element = card(judged, state, `Your pick: ${project.name} ${picked.release.version}, ${picked.build.index}`, warnings.filter(Boolean));
  element.append(paragraph("muted", linkTo({ wheel: "" }, advice?.ok ? "Back to the recommended wheel" : "Drop this pick")));
  return element;
}

function fittingCard(state, advice) {
  const { project, machine } = state;
  const { release, newest, smaller } = advice;
  const element = card(advice.first, state, `Install ${project.name} ${release.version}`, []);
  if (release !== newest.release) {
    const [remedy] = whatWouldFit([newest.release], state);
    const why = whyNot(newest.nearest, machine).join(" ");
    const text = `${newest.release.version} is newer, but does not fit. ${why}${remedy ? ` It would fit with ${remedy}.` : ""}`;
    element.querySelector(".command").after(paragraph("note older", text));
  }
  if (smaller) {
    const { wheel } = smaller;
    element.append(paragraph("muted smaller", "A smaller wheel, for fewer kinds of GPU, fits too: ", linkTo({ wheel: wheel.file }, wheel.build.index), ` (${wheel.sizeText}).`));
  }
  return element;
}

function nothingFits(state, advice, releases) {
  const { project, machine } = state;
  const { first, nearest } = advice;
  const changes = whatWouldFit(releases, state);
  return make("div", { id: "verdict" },
    make("h2", {}, "Nothing fits"),
    paragraph("", `No release of ${project.name} ${first?.isIdle ? "can use this machine's GPU" : "will run on this machine"}.`),
    paragraph("why", `The nearest wheel is ${nearest.wheel.build.index} of ${nearest.wheel.release.version}. ${whyNot(nearest, machine).join(" ")}`),
    changes.length > 0 && [paragraph("", changes.length > 1 ? "A wheel would fit with any of these:" : "A wheel would fit with:"), make("ul", {}, changes.map((text) => make("li", {}, text)))],
    first?.isIdle && paragraph("fallback", "Or do without its GPU code, and take ", linkTo({ wheel: first.wheel.file }, `the ${first.wheel.build.index} wheel of ${advice.release.version}`), "."));
}

function renderAnswer(state) {
  const { project, picked, machine, open } = state;
  const releases = project?.releases.filter((release) => release.isOffered) ?? [];
  const advice = releases.length && !open.length ? advise(releases, machine) : undefined;
  const parts = [];
  if (project && !releases.length) {
    parts.push(make("div", { id: "verdict" }, make("h2", {}, "Nothing fits"), paragraph("", `Every release of ${project.name} is yanked.`)));
  } else if (advice && !advice.ok) {
    parts.push(nothingFits(state, advice, releases));
  } else if (!advice && !picked) {
    const names = [...(project ? [] : ["package"]), ...open.map((question) => NAMES[question])];
    parts.push(make("p", { id: "waiting" }, `The command appears here. Still to answer: ${listOf(names)}.`));
  }
  if (picked) parts.push(pickedCard(state, advice));
  else if (advice?.ok) parts.push(fittingCard(state, advice));
  byId("answer").replaceChildren(...parts);
  return advice;
}

function row(judged, columns, state) {
  const { wheel, wheel: { build, system } } = judged;
  const marks = { native: "✓", ptx: "PTX", partly: "partly" };
  const cells = columns.map(([, shortName, , place]) => {
    const level = build.about.levels[place];
    const cell = make("td", { className: `gpu ${level}` }, marks[level] && make("span", {}, marks[level]));
    cell.dataset.gpu = shortName;
    return cell;
  });
  const fits = !state.open.length && judged.serves && !isYanked(wheel);
  return make("tr", {},
    make("th", { scope: "row" }, linkTo({ wheel: wheel.file }, build.index),
      build.about.cuda && make("small", {}, ` CUDA ${build.about.cuda}`),
      fits && make("small", { className: "fits" }, " fits"),
      isYanked(wheel) && make("small", { className: "yanked" }, yankOf(wheel))),
    make("td", { className: "platform" }, system.platform, build.about.torch && make("small", {}, build.about.torch)),
    cells,
    make("td", { className: build.about.driver ? "number oldest" : "number" }, String(build.about.driver ?? "no GPU code")),
    make("td", { className: "number" }, wheel.sizeText),
    make("td", { className: "tested", title: system.testedOn }, system.tested));
}

function renderTable(state, advice) {
  const { project, machine } = state;
  byId("wheels").hidden = !project;
  if (!project) return;
  const release = state.release ?? state.picked?.release ?? advice?.release
    ?? project.releases.find((each) => each.isOffered) ?? project.releases[0];
  byId("release").replaceChildren(...project.releases.map(({ version, wheels }) =>
    new Option(`${project.name} ${version}${wheels.every(isYanked) ? " (yanked)" : ""}`, version, false, version === release.version)));
  const leavesOf = leavesFor(machine);
  const collator = new Intl.Collator("en", { numeric: true });
  const judged = release.wheels.map((wheel) => judge(wheel, leavesOf(wheel))).sort((a, b) =>
    a.distance - b.distance || collator.compare(a.wheel.build.index, b.wheel.build.index));
  const shown = showsAllRows ? judged : judged.slice(0, ROWS);
  const columns = site.columns.map((column, place) => [...column, place])
    .filter(([, , , place]) => shown.some(({ wheel }) => wheel.build.about.levels[place] !== "none"));
  const heading = (text, className = "") => make("th", { scope: "col", className }, text);
  byId("grid").replaceChildren(
    make("thead", {}, make("tr", {}, heading("Variant"), heading("For"),
      columns.map(([capability, shortName, title]) => make("th", { scope: "col", className: "gpu", title }, shortName, make("small", {}, capability ?? "\u00a0"))),
      heading("Oldest driver", "number"), heading("Size", "number"), heading("Tested"))),
    make("tbody", {}, shown.map((each) => row(each, columns, state))));
  byId("more").hidden = shown.length === judged.length;
  byId("more").textContent = `Show all ${judged.length} wheels`;
}

function render() {
  const state = understand(readAddress());
  const { choice, project, picked, release, tool, machine } = state;
  kept = { ...choice, wheel: picked?.file, release: release?.version, tool: choice.tool && tool, glibc: machine.glibc };
  if (project && site.packages.length > 1) kept.package = project.name;
  byId("problems").replaceChildren(...state.problems.map((text) => paragraph("warning", text)));
  renderForm(state);
  renderTable(state, renderAnswer(state));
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

function forgetPasted() {
  byId("pasted").value = byId("read").textContent = "";
}

function answer({ name, value }, options) {
  const changes = { [name]: value };
  if (name === "package") changes.release = changes.wheel = "";
  else forgetPasted();
  if (name === "platform") changes.glibc = "";
  if (name === "torch" && cudaInLabel(value.trim())) changes.cuda = "";
  if (name === "cuda" && cudaInLabel(fields.torch.value.trim())) changes.torch = READERS.torch(fields.torch.value.trim());
  go(changes, options);
}

for (const field of Object.values(fields)) {
  if (field.tagName === "SELECT") {
    field.addEventListener("change", () => answer(field));
    continue;
  }
  // A typed answer is one step in the history, and is not called wrong before it is finished.
  field.addEventListener("input", () => {
    const replaces = typingIn === field;
    typingIn = field;
    answer(field, { replaces });
  });
  for (const event of ["change", "blur"]) {
    field.addEventListener(event, () => {
      // Drawing the page anew in any case would swallow the click that ends the typing.
      const isWrong = typingIn === field && field.value && !READERS[field.name](field.value.trim());
      typingIn = undefined;
      if (isWrong) render();
    });
  }
}
byId("pasted").addEventListener("input", ({ target }) => {
  const { found, remark } = readPasted(target.value);
  const names = Object.keys(NAMES).filter((question) => found[question]).map((question) => NAMES[question]);
  const nothing = target.value.trim() && "The page finds no answer in that. Paste all that the line printed.";
  byId("read").textContent = names.length ? `Filled in: ${listOf(names)}. ${remark}` : remark || nothing;
  go(found);
  if (!byId("waiting")) byId("answer").scrollIntoView({ block: "nearest" });
});
byId("release").addEventListener("change", ({ target }) => go({ release: target.value }));
byId("more").addEventListener("click", () => {
  showsAllRows = true;
  render();
});
addEventListener("click", ({ target }) => {
  if (target.matches(".copy")) copy(target);
  if (!target.matches(".tools button")) return;
  go({ tool: target.value });
  document.querySelector(".tools [aria-pressed=true]").focus();
});
addEventListener("hashchange", () => {
  typingIn = undefined;
  forgetPasted();
  render();
  if (readAddress().wheel) byId("answer").scrollIntoView({ block: "nearest" });
});

byId("gpus").replaceChildren(new Option("No NVIDIA GPU", "none"), ...site.products.map(([name, capability]) => new Option(capability, name)));
byId("doctor").textContent = withSite(byId("doctor").textContent);
byId("install").hidden = false;
render();
