//! Names and creates the files of --results.

use crate::failure::{ErrorContext, Result, usage};
use crate::parallel::Options;
use crate::parallel::template::{Filling, Template, Value};
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

const NAME_BYTES: usize = 255;

pub struct Results {
    name: Template,
    /// The columns' names, from --header.
    columns: Vec<Value>,
}

/// One job's files.
pub struct Place {
    streams: [PathBuf; 2],
    /// It holds the job's number. It is written last, so it shows that the job has ended.
    seq: PathBuf,
}

/// A value as the name of one folder. Different values never share a name.
fn folder_name(value: &[u8]) -> Vec<u8> {
    let mut name = if value == b"." || value == b".." { vec![b'\\'] } else { Vec::new() };
    for byte in value {
        match byte {
            b'\\' => name.extend(br"\\"),
            b'/' => name.extend(br"\_"),
            _ => name.push(*byte),
        }
    }
    if name.len() > NAME_BYTES {
        name.truncate(NAME_BYTES - 17);
        name.extend(format!("-{:016x}", xxhash_rust::xxh3::xxh3_64(value)).bytes());
    }
    name
}

impl Results {
    pub fn new(options: &Options, columns: Vec<Value>) -> Result<Option<Self>> {
        let Some(text) = &options.results else { return Ok(None) };
        let name = Template::plain(std::slice::from_ref(text), options, &columns)?;
        let is_table =
            [".csv", ".tsv", ".json"].iter().any(|ending| text.as_bytes().ends_with(ending.as_bytes()));
        if text.is_empty() {
            usage!("--results needs the name of a folder");
        } else if is_table && !name.has_replacements() {
            usage!(
                "--results as one CSV, TSV or JSON file is not supported; name a folder, or use `space run --csv`"
            );
        }
        Ok(Some(Self { name, columns }))
    }

    pub fn place(&self, rows: &[Vec<Value>], filling: Filling) -> Place {
        let mut path = self.name.fill(filling);
        if !self.name.has_replacements() {
            path.push(b'/');
            for row in rows {
                let name = |index: usize| {
                    self.columns.get(index).cloned().unwrap_or_else(|| (index + 1).to_string().into())
                };
                let mut columns: Vec<_> =
                    row.iter().enumerate().map(|(index, value)| (name(index), value)).collect();
                if !self.columns.is_empty() {
                    columns.sort_by(|one, other| one.0.cmp(&other.0));
                }
                for (name, value) in columns {
                    path.extend([&name[..], b"/", &folder_name(value), b"/"].concat());
                }
            }
            // Jobs without values would overwrite each other's files.
            if rows.is_empty() {
                path.extend(format!("{}/", filling.number).bytes());
            }
        }
        let endings = if path.ends_with(b"/") { ["stdout", "stderr", "seq"] } else { ["", ".err", ".seq"] };
        let [stdout, stderr, seq] =
            endings.map(|ending| OsStr::from_bytes(&[&path, ending.as_bytes()].concat()).into());
        Place { streams: [stdout, stderr], seq }
    }
}

impl Place {
    pub fn is_complete(&self) -> bool {
        self.seq.exists() && self.streams[0].exists()
    }

    /// The empty files for standard output and error.
    pub fn create(&self) -> Result<[File; 2]> {
        self.seq
            .parent()
            .into_iter()
            .try_for_each(|folder| fs::create_dir_all(folder).within(folder.display()))?;
        match fs::remove_file(&self.seq) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            removed => removed.within(self.seq.display())?,
        }
        let [stdout, stderr] = self.streams.each_ref().map(|path| File::create(path).within(path.display()));
        Ok([stdout?, stderr?])
    }

    pub fn complete(&self, number: u64) -> Result {
        fs::write(&self.seq, number.to_string()).within(self.seq.display())
    }
}
