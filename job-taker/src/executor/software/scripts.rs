//! The shell code that builds an environment or fetches an image. It runs in the folder that is to hold the result, with the
//! runtime's program in `$1` and the name of the file or image in `$2`. No text of a user becomes code.

use crate::site::recipe::{Built, Recipe};
use space_model::spec::{IMAGE_ARCHIVE, Runtime, SIF_IMAGE};
use std::collections::BTreeMap;

/// The names of the results in that folder.
pub const ENVIRONMENT: &str = "env";
pub const APPTAINER_IMAGE: &str = SIF_IMAGE;
/// A line that says that Docker's daemon runs under the account.
pub const ROOTLESS: &str = "rootless";

/// Downloads are removed with the build's `TMPDIR`, so that only environments take room. A run without a server keeps no
/// environment, and uses the user's own caches. Files are copied, since a link would make the cache read-only too.
const OWN_CACHES: &str = r#"export UV_CACHE_DIR="${UV_CACHE_DIR:-$TMPDIR/uv}" UV_PYTHON_INSTALL_DIR="${UV_PYTHON_INSTALL_DIR:-$PWD/python}"
export MAMBA_ROOT_PREFIX="$TMPDIR/mamba" CONDA_PKGS_DIRS="${CONDA_PKGS_DIRS:-$TMPDIR/mamba/pkgs}" PIP_NO_CACHE_DIR=1
export APPTAINER_CACHEDIR="${APPTAINER_CACHEDIR:-$TMPDIR/apptainer}""#;

const UV: &str = r#"export UV_PROJECT_ENVIRONMENT="$PWD/env" VIRTUAL_ENV="$PWD/env" UV_LINK_MODE=copy UV_COMPILE_BYTECODE=1 UV_NO_PROGRESS=1
cd .environment
case $2 in
pyproject.toml | uv.lock)
    frozen=; [ "$2" != uv.lock ] || frozen=--frozen
    "$1" sync $frozen --no-install-workspace --no-editable >&2 ;;
*)
    "$1" venv --no-project "$VIRTUAL_ENV" >&2
    "$1" pip install --python "$VIRTUAL_ENV" --requirement "./$2" >&2 ;;
esac"#;

const MICROMAMBA: &str = r#"prefix=$PWD/env
cd .environment
case $2 in *.yml | *.yaml) file=$2 ;; *) file=environment.yml; cp "./$2" $file ;; esac
"$1" create --yes --always-copy --prefix "$prefix" --file "./$file" >&2
[ ! -e "$prefix/conda-meta/state" ] || cat "$prefix/conda-meta/state""#;

/// The `variables` of an `environment.yml`, from the state that its build has printed.
pub fn variables(built: &Built) -> BTreeMap<String, String> {
    let mut state: BTreeMap<String, _> = serde_json::from_str(&built.printed).unwrap_or_default();
    state.remove("env_vars").unwrap_or_default()
}

/// A job that calls `pip` must not reach that of another Python.
const PIP: &str = r#"for pip in ../env/bin/pip ../env/bin/pip3; do
    [ -e $pip ] || { printf '#!/bin/sh\nexec "${0%%/*}/python" -m pip "$@"\n' >$pip; chmod +x $pip; }
done"#;

/// One job must not change what the next one finds.
const PROTECT: &str = "cd ..; chmod -R a-w env";

const APPTAINER_PULL: &str = r#""$1" pull ${3:+--no-https} .image.sif "docker://$2" >&2"#;
const APPTAINER_LOAD: &str = r#"if gzip -t .image.tar 2>/dev/null; then gzip -dc <.image.tar >unpacked; mv unpacked .image.tar; fi
kind=oci; ! tar -tf .image.tar manifest.json >/dev/null 2>&1 || kind=docker
"$1" build .image.sif "$kind-archive:.image.tar" >&2
rm -f .image.tar"#;

const IS_ROOTLESS: &str =
    r#"case $("$1" info --format '{{.SecurityOptions}}') in *rootless*) echo rootless ;; esac"#;
const DOCKER_PULL: &str = r#""$1" pull "$2" >&2; echo "$2""#;
const PODMAN_PULL: &str = r#""$1" pull ${3:+--tls-verify=false} "$2" >&2; echo "$2""#;
/// The archive's names are taken out first, or loading it would move those tags away from the account's own images.
const LOAD: &str = r#"mkdir unpacked; tar -C unpacked --no-same-owner -xf .image.tar; rm -f .image.tar unpacked/repositories
for list in manifest.json index.json; do
    [ -f unpacked/$list ] || continue
    tr -d '\n' <unpacked/$list | sed -E 's/"RepoTags" *: *\[[^]]*\]/"RepoTags":null/g; s/(image\.name|image\.ref\.name)"/\1.given"/g' >$list
    mv -f $list unpacked
done
loaded=$(cd unpacked && tar -c -- * | "$1" load --quiet)
rm -rf unpacked
[ "$(echo "$loaded" | grep -c '^Loaded image')" = 1 ] || { echo "the archive must hold one image: $loaded" >&2; exit 1; }
"$1" image inspect --format '{{.Id}}' "${loaded##*: }""#;

/// None if the staged file is all that is needed. `$3` is not empty for a registry on loopback.
pub fn for_recipe(recipe: &Recipe, uses_own_caches: bool) -> Option<String> {
    let steps: &[&str] = match (recipe.runtime, &*recipe.name) {
        (Runtime::Uv, _) => &[UV, PIP, PROTECT],
        (Runtime::Micromamba, _) => &[MICROMAMBA, PROTECT],
        (_, SIF_IMAGE) => return None,
        (Runtime::Apptainer, IMAGE_ARCHIVE) => &[APPTAINER_LOAD],
        (Runtime::Apptainer, _) => &[APPTAINER_PULL],
        (Runtime::Docker, IMAGE_ARCHIVE) => &[IS_ROOTLESS, LOAD],
        (Runtime::Docker, _) => &[IS_ROOTLESS, DOCKER_PULL],
        (Runtime::Podman, IMAGE_ARCHIVE) => &[LOAD],
        (Runtime::Podman, _) => &[PODMAN_PULL],
    };
    let start = ["set -e", r#"export TMPDIR="${TMPDIR:-/tmp}""#]
        .into_iter()
        .chain(uses_own_caches.then_some(OWN_CACHES));
    Some(start.chain(steps.iter().copied()).collect::<Vec<_>>().join("\n"))
}
