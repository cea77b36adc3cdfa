//! Finds the image that the user means: a file, a tag in a registry, or an image that was built on this machine.

use super::context::Context;
use super::registry;
use super::software::Resolved;
use super::uploads::Uploads;
use crate::Input;
use crate::error::{ErrorContext, Result};
use space_model::invalid;
use space_model::spec::{IMAGE_ARCHIVE, ImageReference, SIF_IMAGE};
use std::io::Read;
use std::path::Path;
use std::process::Stdio;
use tokio::process::Command;

/// An image in the store of Docker or Podman.
struct LocalImage {
    program: &'static str,
    id: String,
    /// Its digests in the registries that it was pulled from or pushed to.
    published: Vec<ImageReference>,
}

impl LocalImage {
    async fn find(name: &str) -> Option<Self> {
        for program in ["docker", "podman"] {
            let format = "{{.Id}}{{range .RepoDigests}} {{.}}{{end}}";
            let mut inspect = Command::new(program);
            let found = inspect
                .args(["image", "inspect", "--format", format, name])
                .stdin(Stdio::null())
                .output()
                .await;
            let Some(found) = found.ok().filter(|found| found.status.success()) else { continue };
            let printed = String::from_utf8_lossy(&found.stdout);
            let mut words = printed.split_whitespace();
            let id = words.next()?.into();
            return Some(Self {
                program,
                id,
                published: words.filter_map(|word| word.parse().ok()).collect(),
            });
        }
        None
    }

    /// Saves it by its id, so that loading it gives no tag of the site another meaning.
    async fn save(&self, file: &Path) -> Result<()> {
        let mut save = Command::new(self.program);
        let saved =
            save.arg("save").arg("--output").arg(file).arg(&self.id).stdin(Stdio::null()).output().await;
        match saved.within(self.program)? {
            saved if saved.status.success() => Ok(()),
            saved => invalid!(
                "{} cannot save the image: {}",
                self.program,
                String::from_utf8_lossy(&saved.stderr).trim()
            ),
        }
    }
}

async fn from_file(path: &Path, context: &Context, uploads: &mut Uploads) -> Result<Resolved> {
    let mut start = Vec::new();
    let reading =
        std::fs::File::open(context.locate(path)).and_then(|file| file.take(512).read_to_end(&mut start));
    reading.within(format_args!("--image {}", path.display()))?;
    let name = match (start.get(32..41), start.get(257..262)) {
        (Some(b"SIF_MAGIC"), _) => SIF_IMAGE,
        (_, Some(b"ustar")) => IMAGE_ARCHIVE,
        _ if start.starts_with(&[0x1f, 0x8b]) => IMAGE_ARCHIVE,
        _ => invalid!(
            "{} is neither a SIF image nor an archive of `docker save`; build the image first",
            path.display()
        ),
    };
    Ok((name.into(), vec![Input::new(name, uploads.add(path, context).await?.to_string())]))
}

pub async fn resolve(given: &str, context: &Context, uploads: &mut Uploads) -> Result<Resolved> {
    let is_path =
        given.starts_with(['.', '/']) || [".sif", ".tar", ".tar.gz"].iter().any(|end| given.ends_with(end));
    if is_path || context.locate(given).is_file() && given.contains('.') {
        return from_file(given.as_ref(), context, uploads).await;
    }
    let reference: ImageReference = given.parse()?;
    if reference.digest.is_some() {
        return Ok((reference.to_string(), Vec::new()));
    }
    // As with `docker run`, a short name means the image on this machine, if there is one.
    let name = given.trim_start_matches("docker://");
    let local = if reference.registry.is_none() { LocalImage::find(name).await } else { None };
    let local = match local {
        Some(local) => local,
        None => match registry::digest_of(&reference).await {
            Ok(digest @ Some(_)) => {
                return Ok((ImageReference { digest, ..reference }.to_string(), Vec::new()));
            }
            Ok(None) => match LocalImage::find(name).await {
                Some(local) => LocalImage { published: Vec::new(), ..local },
                None => invalid!(
                    "the image {given} is not found in its registry or on this machine; check its name"
                ),
            },
            // A copy on this machine may be out of date.
            Err(why) => invalid!(
                "the image {given} is not found: {why}; check its name, log in, or give its @sha256:DIGEST or an archive of `docker save`"
            ),
        },
    };
    let is_same = |other: &&ImageReference| {
        (&other.registry, &other.repository) == (&reference.registry, &reference.repository)
    };
    // Docker's newer store gives a digest to images that were never pushed, and that digest is then their id.
    let is_pushed =
        |other: &&ImageReference| other.digest.as_ref().is_some_and(|digest| !local.id.ends_with(digest));
    if let Some(published) = local.published.iter().filter(is_same).find(is_pushed) {
        return Ok((published.to_string(), Vec::new()));
    }
    let file = uploads.scratch()?.join("image.tar");
    local.save(&file).await?;
    from_file(&file, context, uploads).await
}
