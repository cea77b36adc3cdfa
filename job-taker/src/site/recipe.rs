//! Says how an image or an environment is made. A pilot passes this to its head node, so it is part of the mailbox's format.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use space_model::spec::{IMAGE_ARCHIVE, Input, Runtime, SIF_IMAGE};
use std::path::PathBuf;
use tokio::sync::{mpsc, oneshot};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Recipe {
    pub owner: String,
    /// The job that asks for it.
    pub job: String,
    pub runtime: Runtime,
    /// The job's `image` or `environment`.
    pub name: String,
    pub files: Vec<Input>,
}

impl Recipe {
    pub fn is_environment(&self) -> bool {
        matches!(self.runtime, Runtime::Uv | Runtime::Micromamba)
    }

    /// Whether it is an image that comes in a file, and not from a registry.
    pub fn is_file(&self) -> bool {
        matches!(&*self.name, SIF_IMAGE | IMAGE_ARCHIVE)
    }

    /// Equal for jobs that can share what is made.
    pub fn key(&self) -> String {
        let files: std::collections::BTreeMap<_, _> =
            self.files.iter().map(|file| (&file.name, file.content())).collect();
        let all = serde_json::json!([self.owner, self.runtime, self.name, files]);
        format!("{:x}", Sha256::digest(all.to_string()))
    }
}

/// An image or environment that is ready.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Built {
    pub folder: PathBuf,
    /// What the build has printed. For Docker and Podman, that is how to name the image.
    pub printed: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct BuildFailure {
    pub reason: String,
    /// The job that shows the log, and the end of that.
    pub log: Option<(String, String)>,
}

impl<E: std::error::Error> From<E> for BuildFailure {
    fn from(error: E) -> Self {
        Self { reason: error.to_string(), log: None }
    }
}

/// A pilot's way to have its head node build something in the shared folder.
pub type HeadNode = mpsc::UnboundedSender<(Recipe, oneshot::Sender<Result<Built, BuildFailure>>)>;
