//! The container image or the environment that a job runs in. Their files are inputs with reserved names, which takers keep
//! for all jobs and do not copy into each job's folder.

use super::{Input, JobSpec};
use crate::id::is_hash;
use crate::{Invalid, invalid, text::excerpt};
use serde::{Deserialize, Serialize};
use std::fmt;
use std::str::FromStr;

/// The names of the input that holds an image: Apptainer's own format, and what `docker save` writes.
pub const SIF_IMAGE: &str = ".image.sif";
pub const IMAGE_ARCHIVE: &str = ".image.tar";
/// The folder of the inputs that describe an environment.
pub const ENVIRONMENT_FILES: &str = ".environment/";
const DOCKER_HUB: &str = "docker.io";

/// A program that runs containers or builds environments.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Runtime {
    Apptainer,
    Podman,
    Docker,
    Uv,
    Micromamba,
}

impl Runtime {
    pub const ALL: [Self; 5] = [Self::Apptainer, Self::Podman, Self::Docker, Self::Uv, Self::Micromamba];

    pub fn name(self) -> &'static str {
        match self {
            Self::Apptainer => "apptainer",
            Self::Podman => "podman",
            Self::Docker => "docker",
            Self::Uv => "uv",
            Self::Micromamba => "micromamba",
        }
    }

    /// The one that builds an environment from a file of this name.
    pub fn for_file(name: &str) -> Option<Self> {
        match name.rsplit_once('.')?.1.to_ascii_lowercase().as_str() {
            "txt" | "in" => Some(Self::Uv),
            "yml" | "yaml" => Some(Self::Micromamba),
            _ => matches!(name, "pyproject.toml" | "uv.lock").then_some(Self::Uv),
        }
    }
}

/// The kind of software that a job brings.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Software {
    Image,
    SifImage,
    PythonEnvironment,
    CondaEnvironment,
}

impl Software {
    /// The runtimes that can provide it. Only Apptainer's images are files, which other nodes can run without pulling them.
    pub fn runtimes(self, runs_on_other_nodes: bool) -> &'static [Runtime] {
        match self {
            Self::Image if !runs_on_other_nodes => &[Runtime::Apptainer, Runtime::Podman, Runtime::Docker],
            Self::Image | Self::SifImage => &[Runtime::Apptainer],
            Self::PythonEnvironment => &[Runtime::Uv],
            Self::CondaEnvironment => &[Runtime::Micromamba],
        }
    }
}

/// The name of an image in a registry, such as `quay.io/biocontainers/samtools:1.21`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ImageReference {
    /// None for Docker Hub.
    pub registry: Option<String>,
    pub repository: String,
    pub tag: Option<String>,
    /// The SHA-256 of its manifest.
    pub digest: Option<String>,
}

impl ImageReference {
    /// The host that serves it, perhaps with a port.
    pub fn host(&self) -> &str {
        self.registry.as_deref().unwrap_or("registry-1.docker.io")
    }

    /// Whether its registry is on the same machine, and so needs no TLS.
    pub fn is_on_loopback(&self) -> bool {
        let host = self.host().split(':').next().unwrap_or_default();
        host == "localhost" || host.parse().is_ok_and(|address: std::net::Ipv4Addr| address.is_loopback())
    }
}

impl FromStr for ImageReference {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let rest = text.strip_prefix("docker://").unwrap_or(text);
        let (rest, digest) =
            rest.split_once("@sha256:").map_or((rest, None), |(rest, hash)| (rest, Some(hash)));
        let (registry, rest) = match rest.split_once('/') {
            Some((host, rest)) if host.contains(['.', ':']) || host == "localhost" => (Some(host), rest),
            _ => (None, rest),
        };
        let (path, tag) = rest.split_once(':').map_or((rest, None), |(path, tag)| (path, Some(tag)));
        let is_word = |word: &str, others: &str| {
            word.starts_with(|c: char| c.is_ascii_alphanumeric())
                && word.chars().all(|c| c.is_ascii_alphanumeric() || others.contains(c))
        };
        if text.len() > 512
            || !path.split('/').all(|part| is_word(part, "._-") && part == part.to_ascii_lowercase())
            || !registry.is_none_or(|host| is_word(host, ".-:"))
            || !tag.is_none_or(|tag| is_word(tag.trim_start_matches('_'), "._-"))
            || !digest.is_none_or(is_hash)
        {
            invalid!(
                "\"{}\" is neither a file nor the name of an image, such as debian:12 or quay.io/group/tool:1.2",
                excerpt(text)
            );
        }
        let registry = registry.filter(|host| !matches!(*host, DOCKER_HUB | "index.docker.io"));
        let library = if registry.is_none() && !path.contains('/') { "library/" } else { "" };
        let [registry, tag, digest] = [registry, tag, digest].map(|part| part.map(String::from));
        Ok(Self { registry, repository: format!("{library}{path}"), tag, digest })
    }
}

/// Names the registry, since Podman has no default. Apptainer refuses a tag beside a digest.
impl fmt::Display for ImageReference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.registry.as_deref().unwrap_or(DOCKER_HUB), self.repository)?;
        match &self.digest {
            Some(digest) => write!(f, "@sha256:{digest}"),
            None => write!(f, ":{}", self.tag.as_deref().unwrap_or("latest")),
        }
    }
}

impl JobSpec {
    #[doc(hidden)]
    pub fn software(&self) -> Option<Software> {
        match (self.command.image.as_deref(), self.command.environment.as_deref()) {
            (Some(SIF_IMAGE), _) => Some(Software::SifImage),
            (Some(_), _) => Some(Software::Image),
            (_, Some(file)) if Runtime::for_file(file) == Some(Runtime::Micromamba) => {
                Some(Software::CondaEnvironment)
            }
            (_, file) => file.map(|_| Software::PythonEnvironment),
        }
    }

    /// Whether this input holds the job's image or describes its environment.
    #[doc(hidden)]
    pub fn is_software(&self, input: &Input) -> bool {
        self.command.image.as_ref() == Some(&input.name) && matches!(&*input.name, SIF_IMAGE | IMAGE_ARCHIVE)
            || self.command.environment.is_some() && input.name.starts_with(ENVIRONMENT_FILES)
    }

    /// Removes the image or environment.
    #[doc(hidden)]
    pub fn clear_software(&mut self) {
        let inputs = std::mem::take(&mut self.files.inputs);
        self.files.inputs = inputs.into_iter().filter(|input| !self.is_software(input)).collect();
        (self.command.image, self.command.environment) = (None, None);
    }

    pub(super) fn check_software(&self) -> Result<(), Invalid> {
        let has_input = |name: &str| self.files.inputs.iter().any(|input| input.name == name);
        let is_stored = |input: &Input| {
            matches!(input.source.parse(), Ok(super::Source::File { .. } | super::Source::Inline { .. }))
        };
        if let Some(input) =
            self.files.inputs.iter().find(|input| self.is_software(input) && !is_stored(input))
        {
            invalid!("the input {} must be one uploaded file", excerpt(&input.name));
        }
        match (self.command.image.as_deref(), self.command.environment.as_deref()) {
            (Some(_), Some(_)) => {
                invalid!("a job has an image or an environment; put the packages into the image")
            }
            (Some(name @ (SIF_IMAGE | IMAGE_ARCHIVE)), _) if has_input(name) => {}
            (Some(image), _) if image.parse::<ImageReference>()?.digest.is_none() => invalid!(
                "the image {} could change while the batch runs; add its @sha256:DIGEST, which `space submit` looks up",
                excerpt(image)
            ),
            (_, Some(file)) if Runtime::for_file(file).is_none() || file.contains('/') => invalid!(
                "{} describes no environment; give a requirements.txt, pyproject.toml, uv.lock or environment.yml",
                excerpt(file)
            ),
            (_, Some(file)) if !has_input(&format!("{ENVIRONMENT_FILES}{file}")) => {
                invalid!("the job's environment needs the input {ENVIRONMENT_FILES}{}", excerpt(file))
            }
            _ => {}
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn references_get_their_whole_name_and_cannot_pass_for_options() {
        let digest = format!("@sha256:{}", "a".repeat(64));
        for (text, whole) in [
            ("debian".into(), "docker.io/library/debian:latest".into()),
            ("docker://docker.io/lab/tool:1.2--h5_0".into(), "docker.io/lab/tool:1.2--h5_0".into()),
            (format!("localhost:5000/tool:v1{digest}"), format!("localhost:5000/tool{digest}")),
        ] as [(String, String); 3]
        {
            assert_eq!(text.parse::<ImageReference>().unwrap().to_string(), whole);
        }
        for text in
            ["", "--privileged", "-a.b/c", "a b", "./tool.sif", "a/../b", "Tool", "a@sha256:1", "a.b@c/d"]
        {
            assert!(text.parse::<ImageReference>().is_err(), "{text}");
        }
    }
}
