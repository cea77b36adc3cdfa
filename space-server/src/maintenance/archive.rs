//! Reads and writes the backup format, which `docs/operating/backup.md` describes.

use sha2::{Digest, Sha256};
use space_core::error::{Error, Kind, Result, refuse};
use space_store::{Changes, FORMAT, other_format, pack, unpack};
use std::io::{self, BufRead, Read, Write};

const MAGIC: &str = "jobspace backup ";
const RECORDS: u8 = b'R';
const FILE: u8 = b'F';
const END: u8 = b'E';

/// Hashes all that passes through it.
pub struct Hashing<T>(pub T, pub Sha256);

impl<W: Write> Write for Hashing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes).inspect(|length| self.1.update(&bytes[..*length]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

impl<R: Read> Read for Hashing<R> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.0.read(bytes).inspect(|length| self.1.update(&bytes[..*length]))
    }
}

pub struct Writer<W>(Hashing<W>);

impl<W: Write> Writer<W> {
    pub fn new(sink: W) -> io::Result<Self> {
        let mut sink = Hashing(sink, Sha256::new());
        writeln!(sink, "{MAGIC}{FORMAT}").map(|()| Self(sink))
    }

    fn entry(&mut self, kind: u8, length: u64, start: &[u8]) -> io::Result<()> {
        self.0.write_all(&[&[kind][..], &length.to_le_bytes(), start].concat())
    }

    pub fn records(&mut self, space: u32, changes: &Changes) -> io::Result<()> {
        let mut bytes = Vec::new();
        pack(space, changes, &mut bytes);
        self.entry(RECORDS, bytes.len() as u64, &bytes)
    }

    pub fn file(&mut self, space: u32, hash: &str, size: u64, file: impl Read) -> io::Result<()> {
        let start = [&space.to_le_bytes(), hash.as_bytes()].concat();
        self.entry(FILE, start.len() as u64 + size, &start)?;
        // A truncated file is padded with zeros, and its hash then reveals the damage.
        io::copy(
            &mut io::BufReader::with_capacity(1 << 18, file.chain(io::repeat(0)).take(size)),
            &mut self.0,
        )
        .map(drop)
    }

    pub fn finish(mut self) -> io::Result<()> {
        let hash = self.0.1.clone().finalize();
        self.entry(END, hash.len() as u64, &hash)?;
        self.0.flush()
    }
}

pub enum Entry<'a> {
    Records(u32, Changes),
    /// A space's number, a file's expected hash, and the file's bytes.
    File(u32, &'a str, &'a mut dyn Read),
}

pub fn unreadable(error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => {
            Kind::Damaged.because("the backup is cut short or damaged; use another copy")
        }
        _ => Kind::Invalid.because(format!("the backup cannot be read: {error}")),
    }
}

fn array<const N: usize>(source: &mut impl Read) -> Result<[u8; N]> {
    let mut bytes = [0; N];
    source.read_exact(&mut bytes).map(|()| bytes).map_err(unreadable)
}

pub struct Reader<R>(Hashing<io::BufReader<R>>);

impl<R: Read> Reader<R> {
    /// Reads the first line, and fails unless it starts a backup of this format or an earlier one.
    pub fn new(source: R) -> Result<Self> {
        let (mut source, mut line) = (io::BufReader::with_capacity(1 << 18, source), Vec::new());
        source.by_ref().take(40).read_until(b'\n', &mut line).map_err(unreadable)?;
        match String::from_utf8_lossy(&line).trim_end().strip_prefix(MAGIC) {
            Some(format) if matches!(format.parse(), Ok(1..=FORMAT)) => {}
            Some(format) => return Err(other_format("this backup", format, FORMAT)),
            None => refuse!(
                Invalid,
                "this is no backup; those are made by `space-server backup`, and must be unpacked if they were compressed"
            ),
        }
        Ok(Self(Hashing(source, Sha256::new_with_prefix(line))))
    }

    /// Visits each entry. The checksum comes last, so the entries are known to be intact only once this returns `Ok`.
    pub fn each(self, mut visit: impl FnMut(Entry<'_>) -> Result<()>) -> Result<()> {
        let mut source = self.0;
        let damage = || unreadable(io::ErrorKind::UnexpectedEof.into());
        loop {
            let so_far = source.1.clone();
            let ([kind], length) = (array(&mut source)?, u64::from_le_bytes(array(&mut source)?));
            let mut content = source.by_ref().take(length);
            match kind {
                RECORDS if length <= u32::MAX.into() => {
                    let mut bytes = Vec::new();
                    content.read_to_end(&mut bytes).map_err(unreadable)?;
                    let (space, changes) = unpack(bytes.into()).ok_or_else(damage)?;
                    visit(Entry::Records(space, changes))?;
                }
                FILE => {
                    let (space, hash) =
                        (u32::from_le_bytes(array(&mut content)?), array::<64>(&mut content)?);
                    let hash = str::from_utf8(&hash)
                        .ok()
                        .filter(|hash| space_model::id::is_hash(hash))
                        .ok_or_else(damage)?;
                    visit(Entry::File(space, hash, &mut content))?;
                }
                END if length == 32 && array::<32>(&mut content)? == so_far.finalize()[..] => return Ok(()),
                _ => return Err(damage()),
            }
            if content.limit() > 0 {
                return Err(damage());
            }
        }
    }
}
