// Looks a machine up in the trees of chooser.py. Every rule about wheels lives in Python.

function unpack(rows) {
  const values = [];
  for (const row of rows) {
    if (!Array.isArray(row)) {
      values.push(row);
      continue;
    }
    const parts = row.slice(1).map((place) => values[place]);
    values.push(row[0] ? Object.fromEntries(values[row[0] - 1].map((key, i) => [key, parts[i]])) : parts);
  }
  return values.at(-1);
}

const site = unpack(JSON.parse(document.getElementById("data").textContent));
for (const { releases } of site.packages) {
  for (const release of releases) {
    release.wheels = release.wheels.map(([build, system, size, sizeText]) => ({
      build, system, size, sizeText, release,
      file: `${build.stem}-${system.tags}`,
      trees: [...system.systemTrees, ...build.buildTrees],
    }));
  }
}

function compare(a, b) {
  for (let i = 0; i < Math.max(a.length, b.length); i++) {
    if ((a[i] ?? 0) !== (b[i] ?? 0)) return (a[i] ?? 0) - (b[i] ?? 0);
  }
  return 0;
}

const STAGES = ["dev", "a", "b", "rc", undefined, "post"];
const versionKeys = new Map();

function versionKey(text) {
  if (!versionKeys.has(text)) {
    const [, release, stage, number] = /^(\d+(?:\.\d+)*)(?:\.?(dev|a|b|rc|post)(\d+))?/.exec(text);
    const numbers = [...release.split("."), 0, 0].slice(0, 3).map(Number);
    versionKeys.set(text, [...numbers, STAGES.indexOf(stage), Number(number ?? 0)]);
  }
  return versionKeys.get(text);
}

const compareVersions = (a, b) => compare(versionKey(a), versionKey(b));

// A question that is still open holds nothing against a wheel.
function walk(tree, answers) {
  while (tree.ask) {
    const value = answers[tree.ask];
    if (value === undefined) return {};
    const step = () => tree.steps.findLast(([from]) => compareVersions(from, value) <= 0) ?? tree.steps[0];
    tree = tree.cases[value] ?? step()[1];
  }
  return tree;
}

// Gives a function from a wheel to its leaves, each with the GPU that it is for.
function leavesFor(machine) {
  const threads = machine.python && (machine.python.endsWith("t") ? "free" : "gil");
  const each = (machine.gpu ?? [{}]).map((gpu) => [gpu, { ...machine, threads, gpu: gpu.capability }]);
  const walked = new Map();
  return (wheel) => {
    const leaves = [];
    for (const tree of wheel.trees) {
      if (!walked.has(tree)) walked.set(tree, each.map(([gpu, answers]) => ({ ...walk(tree, answers), gpu })));
      if (walked.get(tree)[0].alone) return walked.get(tree);
      leaves.push(...walked.get(tree));
    }
    return leaves;
  };
}

function judge(wheel, leaves) {
  const sum = (key) => leaves.reduce((total, leaf) => leaf[key]?.map((n, i) => n + (total[i] ?? 0)) ?? total, []);
  const has = (key) => leaves.some((leaf) => leaf[key]);
  return {
    wheel, leaves,
    fits: !has("fails"),
    serves: !has("fails") && !has("stops") && !has("idle"),
    isIdle: has("idle"),
    merit: sum("merit"),
    preference: sum("preference"),
    distance: leaves.reduce((total, leaf) => total + (leaf.distance ?? 0), 0),
    pin: highest(leaves.filter((leaf) => leaf.pin), (leaf) => [leaf.pin[0]])?.pin[1],
  };
}

// The first of equals, as in Python.
function highest(items, key) {
  return items.reduce((best, item) => (compare(key(item), key(best)) > 0 ? item : best), items[0]);
}

const isYanked = (wheel) => wheel.build.yanked !== null;

function adviseRelease(release, leavesOf, nearness) {
  const judged = release.wheels.filter((wheel) => !isYanked(wheel)).map((wheel) => judge(wheel, leavesOf(wheel)));
  const fitting = judged.filter((each) => each.fits);
  const first = highest(fitting, (each) => [...each.merit, ...each.preference]);
  const smallest = highest(fitting.filter((each) => !compare(each.merit, first.merit)), (each) => [-each.wheel.size]);
  const unfit = highest(judged.filter((each) => !each.fits), nearness);
  return {
    release, first,
    ok: Boolean(first?.serves),
    smaller: first && smallest.wheel.size < first.wheel.size ? smallest : undefined,
    nearest: first && !first.isIdle ? first : unfit ?? first,
  };
}

// For the newest release that fits, or else as `advise_package` falls back.
function advise(releases, machine) {
  const leavesOf = leavesFor(machine);
  const nearness = ({ distance, wheel: { build: { about: { reach } } } }) =>
    [Number(reach > 0 || machine.gpu[0].capability === "none"), -distance, reach];
  const tried = [];
  for (const release of releases) {
    tried.push(adviseRelease(release, leavesOf, nearness));
    if (tried.at(-1).ok) break;
  }
  const chosen = tried.find((each) => each.ok) ?? tried.find((each) => each.first) ?? tried[0];
  return { ...chosen, newest: tried[0], nearest: highest(tried.map((each) => each.nearest), nearness) };
}

// The least changes to a machine with which something fits, found by trying the answers in `options`.
// A change lists its questions, each with a value. The last has all the values that would do.
function remedies(releases, machine, options) {
  const stillServing = (wheels, partial) => {
    const leavesOf = leavesFor(partial);
    return wheels.filter((wheel) => !leavesOf(wheel).some((leaf) => leaf.fails || leaf.stops || leaf.idle));
  };
  function search([question, ...rest], partial, wheels) {
    const values = [];
    for (const value of options[question]) {
      const changed = { ...partial, [question]: value };
      const left = stillServing(wheels, changed);
      if (!left.length) continue;
      const more = rest.length && search(rest, changed, left);
      if (more) return [[question, [value]], ...more];
      if (!rest.length && advise(releases, changed).ok) values.push(value);
    }
    return values.length ? [[question, values]] : undefined;
  }
  const offered = releases.flatMap((release) => release.wheels).filter((wheel) => !isYanked(wheel));
  const sets = Object.keys(options).reduce((all, name) => [...all, ...all.map((set) => [...set, name])], [[]]);
  const found = [];
  for (const set of sets.slice(1).sort((a, b) => a.length - b.length)) {
    if (found.length && set.length > Math.max(2, found[0].length)) break;
    if (found.some((change) => change.every(([question]) => set.includes(question)))) continue;
    const partial = { ...machine, ...Object.fromEntries(set.map((question) => [question, undefined])) };
    const change = search(set, partial, stillServing(offered, partial));
    if (change) found.push(change);
  }
  return found;
}
