//! What comes before a job's program. Takers and `space reproduce` share this, so that a job starts alike under both.

use super::{JobSpec, canonical_arch, runs_on, shell_quote};

/// Defines `module` where a site's login shells would.
const MODULES: &str = "command -v module >/dev/null || for f in /etc/profile.d/*lmod.sh /etc/profile.d/modules.sh; do [ -r \"$f\" ] && . \"$f\"; done\n";

pub const OPENMP: &str = "OMP_NUM_THREADS";
/// These libraries fall back to `OMP_NUM_THREADS`. So if the job sets that, these variables get the same value.
pub const LIKE_OPENMP: [&str; 4] =
    ["OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS", "NUMEXPR_NUM_THREADS"];
/// The other variables that set a library's thread count.
pub const THREAD_COUNTS: [&str; 5] =
    [OPENMP, "NUMBA_NUM_THREADS", "RAYON_NUM_THREADS", "POLARS_MAX_THREADS", "JULIA_NUM_THREADS"];

/// The thread count in a value of `OMP_NUM_THREADS`. OpenMP takes a list, whose first number is for the outermost level.
pub fn outer_threads(list: &str) -> Option<u64> {
    list.split(',').next()?.trim().parse().ok()
}

/// The executable that the job names for this machine.
pub fn executable(spec: &JobSpec) -> Option<&str> {
    let executables = || spec.command.executables.iter();
    let exact = executables().find(|(arch, _)| canonical_arch(arch) == std::env::consts::ARCH);
    let usable = executables().find(|(arch, _)| runs_on(&canonical_arch(arch), std::env::consts::ARCH));
    exact.or(usable).map(|(_, path)| path).or(spec.command.executable.as_ref()).map(String::as_str)
}

/// Lets shell code use the `module` command.
pub fn with_modules(code: &str) -> String {
    format!("{}{code}", if code.contains("module") { MODULES } else { "" })
}

/// Shell code that activates the job's environments, runs its setup lines, and then executes its own arguments. The lines run in
/// a function, so that they cannot change those arguments. `built` is the folder of an environment that was built for it.
pub fn setup_code(spec: &JobSpec, built: Option<&str>) -> Option<String> {
    let prefixes = spec.command.activate.iter().map(String::as_str).chain(built);
    let lines = prefixes.map(activation).chain(spec.command.setup.clone());
    let step = |line| {
        format!(
            "{{ :\n{line}\n}} || {{ code=$?; echo \"a setup line failed with code $code\" >&2; exit $code; }}\n"
        )
    };
    let steps: String = lines.map(step).collect();
    // A worker's standard input and output carry its calls.
    let streams = if spec.command.call.is_some() { " </dev/null >&2" } else { "" };
    (!steps.is_empty()).then(|| format!("space_setup() {{\n{steps}}}\nspace_setup{streams}\nexec \"$@\""))
}

/// A setup line that does what activating the virtualenv or conda environment in this folder does.
fn activation(prefix: &str) -> String {
    let prefix = shell_quote(prefix);
    format!(
        r#"space_prefix={prefix}; export PATH="$space_prefix/bin:$PATH"
[ -d "$space_prefix" ] || {{ echo "the job does not see its environment $space_prefix" >&2; exit 126; }}
if [ -d "$space_prefix/conda-meta" ]; then
    export CONDA_PREFIX="$space_prefix"
    for space_script in "$space_prefix"/etc/conda/activate.d/*.sh; do
        if [ -r "$space_script" ]; then . "$space_script" </dev/null >&2 || :; fi
    done
else
    export VIRTUAL_ENV="$space_prefix"; unset PYTHONHOME
fi"#
    )
}
