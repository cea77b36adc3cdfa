//! Implements `space data`, which stores files and folders on the server under names.

use super::Context;
use crate::failure::{ErrorContext, Exit, Failure, Result, usage};
use crate::results::{
    Attributes, Body, Folder, Replace, SaveError, content_of, files_of_tree, remove_part_files_at_signal,
    run_blocking,
};
use crate::terminal::{PROCESS, Table, last_failure};
use clap::Subcommand;
use space_client::submission::{Uploads, result_reference};
use space_client::{Client, Content, Source};
use space_model::job::file_name::encode;
use space_model::units::format_size;
use std::path::{Path, PathBuf};

#[derive(Subcommand)]
pub enum Data {
    /// Keep a file or folder under a name, for --input data:NAME
    Put {
        /// The name to keep it under
        name: String,
        /// A file, a folder, or a result such as job:12.7/out.txt
        path: PathBuf,
        /// Replace other data of this name
        #[arg(long)]
        overwrite: bool,
    },
    /// Save named data
    Get {
        /// The name that it is kept under
        name: String,
        /// Where to save it; - prints a file [default: its name]
        path: Option<PathBuf>,
        /// Replace files that differ
        #[arg(long)]
        overwrite: bool,
    },
    /// List the names
    List,
    /// Forget names; jobs that were submitted with them are not affected
    Rm {
        /// The names to forget
        #[arg(value_name = "NAME", required = true)]
        names: Vec<String>,
    },
}

impl Data {
    pub async fn run(self, context: &mut Context) -> Result {
        let client = context.connect.client()?;
        match self {
            Self::Put { name, path, overwrite } => {
                space_model::id::check_plain_name("data's name", &name)?;
                put(&client, &name, &path, overwrite).await?;
                if context.json { context.out.json(&client.data(&name).await?) } else { Ok(()) }
            }
            Self::Get { path: Some(path), .. } if context.json && path.as_os_str() == "-" => {
                usage!("a file is printed as it is; `space data list --json` prints JSON")
            }
            Self::Get { name, path, overwrite } => {
                let replace = if overwrite { Replace::Files } else { Replace::Nothing };
                get(&client, &name, &path.unwrap_or(name.clone().into()), replace, context).await
            }
            Self::List => {
                let kind = |source: &str| if source.starts_with("tree:") { "folder" } else { "file" };
                let row = |data: &space_client::Data| {
                    [data.name.clone(), kind(&data.source).into(), format_size(data.size), data.owner.clone()]
                };
                context.out.list(
                    context.json,
                    &client.data_list().await?,
                    &mut Table::new(["NAME", "KIND", "SIZE", "OWNER"]),
                    row,
                )
            }
            Self::Rm { names } => {
                for name in names {
                    client.remove_data(&name).await?;
                }
                Ok(())
            }
        }
    }
}

async fn put(client: &Client, name: &str, path: &Path, overwrite: bool) -> Result {
    let mut uploads = Uploads::new(Some(client.clone()));
    let data = match path.to_str().and_then(|text| text.strip_prefix("job:")).filter(|_| !path.exists()) {
        Some(result) => {
            let (id, file) = result_reference(result)?;
            client.source_of(id, file).await?
        }
        None => {
            let source = uploads.add(path, &PROCESS).await?.to_string();
            space_client::Data { source, size: uploads.bytes, ..Default::default() }
        }
    };
    let check = async || {
        let old = match client.data(name).await {
            Err(error) if error.status() == Some(404) => return Ok(()),
            old => old?,
        };
        let hash = |source: &str| Some(source.parse::<Source>().ok()?.hash()?.to_owned());
        // Another user's data with this name is no conflict, because it will not be replaced.
        if !overwrite
            && hash(&old.source) != hash(&data.source)
            && old.owner == client.account(None).await?.user
        {
            usage!("the data {name} exists and differs; choose another name, or add --overwrite");
        }
        Ok(())
    };
    // Check before the upload to fail early, and again after it, since the name may have been taken meanwhile.
    check().await?;
    uploads.send(client).await?;
    check().await?;
    Ok(client.keep_data(&space_client::Data { name: name.into(), ..data }).await?)
}

async fn get(client: &Client, name: &str, path: &Path, replace: Replace, context: &mut Context) -> Result {
    let (root, files) = match client.data(name).await?.source.parse()? {
        Source::Tree { .. } if path == "-" => usage!("{name} is a folder; name a place to save it"),
        Source::Tree { hash } => {
            let files = files_of_tree(client, hash).await?;
            std::fs::create_dir_all(path).within(path.display())?;
            (path.into(), files)
        }
        file if path == "-" => {
            let copied = client.copy(Some(&content_of(file)?), &mut context.out).await;
            return copied.map_err(|error| context.out.failure(error));
        }
        file => {
            let path = std::path::absolute(if path.is_dir() { path.join(name) } else { path.into() })
                .within(path.display())?;
            let name = encode(path.file_name().unwrap_or_default());
            (path.parent().unwrap_or(&path).into(), vec![(name, content_of(file)?)])
        }
    };
    remove_part_files_at_signal()?;
    let client = client.clone();
    run_blocking(move || save(&client, Folder::new(root), &files, replace)).await
}

/// Saves as many files as possible, and reports each one that fails.
fn save(client: &Client, mut folder: Folder, files: &[(String, Content)], replace: Replace) -> Result {
    let mut outcome = Ok(());
    for (name, content) in files {
        let attributes = Attributes::of(content);
        let failure: Failure = match folder.save(name, Body::of(client, content), attributes, replace) {
            Ok(()) => continue,
            Err(SaveError::Differs(why)) => {
                Exit::Usage.because(format_args!("{why}; to replace it, add --overwrite"))
            }
            Err(SaveError::Unwritable(why)) => Exit::Usage.because(why),
            Err(SaveError::Lost(why)) => Exit::Server.because(format_args!("{name} cannot be saved: {why}")),
            Err(SaveError::Server(error)) => return last_failure(outcome, Err(error.into())),
        };
        outcome = last_failure(outcome, Err(failure));
    }
    folder.finish_folders();
    outcome
}
