// Reads what people type and paste.

const wordsOf = (text) => text.toUpperCase().match(/[A-Z0-9]+/g) ?? [];
const products = new Map(site.products.map((product) => [wordsOf(product[0]).join(""), product]));

// Each name within the words, the longest first, as in NVIDIA A100-SXM4-80GB.
function namesIn(words) {
  for (let length = words.length; length > 0; length--) {
    for (let start = 0; start + length <= words.length; start++) {
      const product = products.get(words.slice(start, start + length).join(""));
      if (product) return [...namesIn(words.slice(0, start)), product, ...namesIn(words.slice(start + length))];
    }
  }
  return [];
}

// The names within the text. Or else one that ends so, as for 4090.
function productsIn(text) {
  // nvidia-smi cuts long names, and what is left of the last word may be another card's name.
  const words = wordsOf(text.replace(/\w*\.\.\.$/, ""));
  const named = namesIn(words);
  // A word that is left over may be a card that we would drop unseen.
  const known = new Set(named.flatMap(([name]) => [...wordsOf(name), wordsOf(name).join("")]));
  if (named.length) return words.some((word) => !known.has(word) && /^[A-Z]{0,3}\d{3,4}$/.test(word)) ? [] : named;
  const ending = site.products.filter(([name]) => wordsOf(name).at(-1) === words[0]);
  return ending.length === 1 && /^(TI|SUPER)*$/.test(words.slice(1).join("")) ? ending : [];
}

function readGpu(text) {
  const [, name, major, minor] = /^(.*?)\s*\((\d\d?)\.(\d)\)$/.exec(text) ?? /^()(\d\d?)\.(\d)$/.exec(text)
    ?? /^()sm_?(\d\d?)(\d)[af]?$/i.exec(text) ?? [];
  if (major) return major >= 3 ? { name: name || "GPU", capability: `${Number(major)}.${minor}` } : undefined;
  if (/^\d+\.\d\s|\s\d+\.\d$/.test(text)) return text.split(/\s+/).flatMap(readGpu);
  const named = productsIn(text).map(([name, capability]) => ({ name, capability }));
  return named.length ? named : undefined;
}

const NO_GPU = [{ name: "none", capability: "none" }];
const TORCH = /^(\d+\.\d+(?:\.\d+)?(?:\.?(?:dev|a|b|rc|post)\d+)?)(?:\+([\w.]+))?$/;
const matching = (pattern) => (text) => (pattern.test(text) ? text : undefined);

// Each gives the answer that a text means, or nothing.
const READERS = {
  gpu(text) {
    if (/^(none|no nvidia gpu)$/i.test(text)) return NO_GPU;
    const gpus = text.split(/\s*(?:[,;&+]|\band\b)\s*/i).filter(Boolean).flatMap(readGpu);
    if (!gpus.length || gpus.includes(undefined)) return undefined;
    return gpus.filter((gpu, i) => gpus.findIndex((other) => other.capability === gpu.capability) === i);
  },
  driver: matching(/^\d{3,4}(\.\d+){0,2}$/),
  platform: (text) => site.options.platform.find(([value]) => value === text)?.[0],
  glibc: matching(/^\d+\.\d+(\.\d+)?$/),
  python: matching(/^3\.([6-9]|[12]\d)(\.\d+)?t?$/),
  torch: (text) => (/^none$/i.test(text) ? "none" : TORCH.exec(text)?.[1]),
  cuda: matching(/^(\d\d?\.\d|cpu)$/),
};

// What the label in a version such as 2.10.0+cu128 says of torch's build.
function cudaInLabel(torch) {
  const label = TORCH.exec(torch)?.[2] ?? "";
  const [, major, minor] = /^cu(\d\d)(\d)/.exec(label) ?? [];
  return major ? `${major}.${minor}` : /^(cpu|rocm|xpu)/.test(label) ? "cpu" : "";
}

// The answers in the output of the page's line, of nvidia-smi, or of wheelmill doctor.
// An empty answer takes an earlier one back.
function readPasted(pasted) {
  const text = pasted.replace(/\x1b\[[\d;]*m/g, "").replace(/\r\n?/g, "\n").replace(/[^\S\n]+/g, " ").replace(/^[ >]+| $/gm, "");
  const all = (pattern) => [...text.matchAll(pattern)];
  const last = (pattern) => all(pattern).at(-1) ?? [];
  const found = {};
  let remark = "";

  const queried = all(/^(?:GPU )?([^,\n]+), (?:(\d+\.\d)|\[?N\/A\]?), (\d{3,}[\d.]*)$/gm);
  const gpus = [
    ...queried.map(([, name, capability]) => (capability ? `${name} (${capability})` : name)),
    ...all(/^\| \d+ (.+?) (?:On|Off|WDDM|TCC|MCDM) \|/gm).map((row) => row[1]),
    ...all(/^GPU \d+: (.+) \(UUID/gm).map((row) => row[1]),
    ...all(/^GPU (.+ \(\d+\.\d\))$/gm).flatMap((row) => row[1].split(", ")),
  ].map((name) => name.replace(/^(\d+ x )?(NVIDIA )?/, ""));
  const driver = queried.at(-1)?.[3] ?? last(/(?:^Driver|Driver Version:) (\d{3,}[\d.]*)/gm)[1] ?? last(/NVIDIA-SMI (\d{3,}[\d.]*)/g)[1];
  if (gpus.length) {
    Object.assign(found, { gpu: [...new Set(gpus)].join(", "), driver: driver ?? "" });
  } else if (/Failed to initialize NVML|NVIDIA-SMI has failed|NVIDIA-SMI couldn't/i.test(text)) {
    Object.assign(found, { gpu: "", driver: "" });
    remark = "nvidia-smi cannot reach the driver, so no wheel can use the GPU yet. Restart the machine, or install the driver again.";
  } else if (/^GPU none$|No devices were found|nvidia-smi'?:? (command not found|not found|is not recognized)|not found: nvidia-smi/im.test(text)) {
    Object.assign(found, { gpu: "none", driver: "" });
    remark = "No NVIDIA GPU was found. If you have one, install its driver first.";
  } else if (driver) {
    found.driver = driver;
  }

  const [, system, cpu, rest] = last(/^System (Linux|linux|musllinux|Windows|windows|Darwin|macos)[ -](\w+)(.*)$/gm);
  if (system) {
    found.glibc = /glibc (\d+\.\d+)/.exec(rest)?.[1] ?? "";
    const name = { Linux: found.glibc ? "linux" : "musllinux", Darwin: "macos" }[system] ?? system;
    found.platform = READERS.platform(`${name}-${cpu}`.toLowerCase()) ?? "other";
  }
  const [, python, threads] = last(/^Python (\d\.\d+(?:\.\d+)?)(?:(?:a|b|rc)\d+)?\+?(t?)$/gm);
  if (python) found.python = python + threads;
  const [, torch, build] = last(/^torch (none|\d\S*)(.*)$/gim);
  if (torch) {
    found.torch = READERS.torch(torch) ?? torch;
    const cuda = /CUDA (\d+\.\d)/.exec(build)?.[1] ?? (/no CUDA|CUDA None/.test(build) ? "cpu" : cudaInLabel(torch));
    found.cuda = found.torch === "none" ? "" : cuda;
  }
  return { found, remark };
}
