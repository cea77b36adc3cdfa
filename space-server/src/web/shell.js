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

/** Does what `activation` in the model's `spec/startup.rs` does. @param {string} prefix */
function activation(prefix) {
  return `space_prefix=${quoted(prefix)}; export PATH="$space_prefix/bin:$PATH"
if [ -d "$space_prefix/conda-meta" ]; then
  export CONDA_PREFIX="$space_prefix"
  for space_script in "$space_prefix"/etc/conda/activate.d/*.sh; do
    if [ -r "$space_script" ]; then . "$space_script" </dev/null >&2 || :; fi
  done
else
  export VIRTUAL_ENV="$space_prefix"; unset PYTHONHOME
fi`;
}

/**
 * The words before the program. The setup lines are code, and see the job's variables. So they run in a shell of their own, as
 * they do on the taker, and in a function, so that they cannot change the program's arguments.
 * @param {Spec} spec
 */
function setup(spec) {
  const lines = [...(spec.activate ?? []).map(activation), ...(spec.setup ?? [])];
  const steps = lines.map((line) => `{ :\n${line}\n} || exit\n`).join("");
  return steps ? ["bash", "-c", quoted(`space_setup() {\n${steps}}\nspace_setup\nexec "$@"`), "setup"] : [];
}

/** Empty if the job has no program. @param {Spec} spec @param {number} index */
export function shellLine(spec, index) {
  const name = spec.bash ? "bash" : (spec.executable ?? Object.values(spec.executables ?? {})[0] ?? spec.application);
  if (!name) return "";
  const namesIndex = [...(spec.arguments ?? []), ...(spec.setup ?? [])].some((text) =>
    text.includes("SPACE_JOB_INDEX"),
  );
  const variables = Object.entries({ ...spec.env, ...(namesIndex && { SPACE_JOB_INDEX: String(index) }) });
  const redirections = /** @type {const} */ ([
    ["<", spec.stdin],
    [">", spec.stdout],
    ["2>", spec.stderr],
  ]).map(([operator, path]) => {
    if (!path) return "";
    return operator === "2>" && path === spec.stdout ? "2>&1" : operator + quoted(path);
  });
  const words = [
    spec.cwd && `cd ${quoted(spec.cwd)} &&`,
    variables.some(([variable]) => !/^[A-Za-z_]\w*$/.test(variable)) && "env --",
    ...variables.map(([variable, value]) => `${quoted(variable)}=${quoted(value)}`),
    ...setup(spec),
    program(name),
    ...(spec.arguments ?? []).map(quoted),
    ...redirections,
  ];
  return words.filter(Boolean).join(" ");
}
