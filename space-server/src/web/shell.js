// Writes a job's command as it would be typed into Bash.

/** Control and format characters, which could hide or reorder a part of the line. */
const UNSEEN = /(?![\n\t])[\p{Cc}\p{Cf}\u2028\u2029]/u;

/** @param {string} word */
function quoted(word) {
  if (/^[\w+./:@%,=-]+$/.test(word)) return word;
  if (!UNSEEN.test(word)) return `'${word.replaceAll("'", "'\\''")}'`;
  const bytes = (/** @type {string} */ character) =>
    Array.from(new TextEncoder().encode(character), (byte) => `\\x${byte.toString(16).padStart(2, "0")}`).join("");
  return `$'${word.replace(/['\\]/g, "\\$&").replace(new RegExp(UNSEEN, "gu"), bytes)}'`;
}

/** The shell would take a bare word with `=` for a variable. @param {string} word */
function program(word) {
  return quoted(word) === word && word.includes("=") ? `'${word}'` : quoted(word);
}

/** Empty if the job has no program. @param {Spec} spec */
export function shellLine(spec) {
  const name = spec.bash ? "bash" : (spec.executable ?? Object.values(spec.executables ?? {})[0] ?? spec.application);
  if (!name) return "";
  const variables = Object.entries(spec.env ?? {});
  const redirections = /** @type {const} */ ([
    ["<", spec.stdin],
    [">", spec.stdout],
    ["2>", spec.stderr],
  ]).map(([operator, path]) => {
    if (!path) return "";
    return operator === "2>" && path === spec.stdout ? "2>&1" : operator + quoted(path);
  });
  // The setup lines are code, and see the job's variables. So they run in a shell of their own, as they do on the taker.
  const setup = spec.setup?.length ? ["bash", "-c", quoted(`${spec.setup.join("\n")}\nexec "$@"`), "setup"] : [];
  const words = [
    spec.cwd && `cd ${quoted(spec.cwd)} &&`,
    variables.some(([variable]) => !/^[A-Za-z_]\w*$/.test(variable)) && "env --",
    ...variables.map(([variable, value]) => `${quoted(variable)}=${quoted(value)}`),
    ...setup,
    program(name),
    ...(spec.arguments ?? []).map(quoted),
    ...redirections,
  ];
  return words.filter(Boolean).join(" ");
}
