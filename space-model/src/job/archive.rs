//! Reads and writes the `.tar.zst` archive that holds a job's output files when they are too many to list in its result.

use super::file_name;
use jiff::SignedDuration;
use std::cell::Cell;
use std::ffi::OsStr;
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use tar::{EntryType, Header};

/// A file or folder in an archive.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Member {
    /// The name in the form that a result's file list uses, so a folder's name ends in `/`.
    pub name: String,
    pub size: u64,
    pub mode: u32,
    /// Nanoseconds since 1970.
    pub modified: Option<i64>,
}

pub struct Writer<W: Write>(tar::Builder<zstd::Encoder<'static, W>>);

impl<W: Write> Writer<W> {
    pub fn new(sink: W) -> io::Result<Self> {
        Ok(Self(tar::Builder::new(zstd::Encoder::new(sink, 1)?)))
    }

    /// `bytes` must yield exactly the member's size.
    pub fn add(&mut self, member: &Member, bytes: impl Read) -> io::Result<()> {
        let mut header = Header::new_gnu();
        header.set_entry_type(if member.name.ends_with('/') {
            EntryType::Directory
        } else {
            EntryType::Regular
        });
        header.set_size(member.size);
        header.set_mode(member.mode);
        header.set_uid(0);
        header.set_gid(0);
        if let Some(time) = member.modified.map(SignedDuration::from_nanos) {
            header.set_mtime(time.as_secs().max(0).unsigned_abs());
            let (sign, exact) = (if time.is_negative() { "-" } else { "" }, time.unsigned_abs());
            let record = format!("{sign}{}.{:09}", exact.as_secs(), exact.subsec_nanos());
            self.0.append_pax_extensions([("mtime", record.as_bytes())])?;
        }
        self.0.append_data(&mut header, file_name::decode(&member.name), bytes)
    }

    pub fn finish(self) -> io::Result<W> {
        self.0.into_inner()?.finish()
    }
}

/// The size limit for a member's name and other headers, since those are read into memory.
const HEADER_BYTES: u64 = 64 << 10;

/// A reader that fails once more bytes have been read than its allowance.
struct Limited<'a, R>(R, &'a Cell<u64>);

impl<R: Read> Read for Limited<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        let left = self.1.get().checked_sub(length as u64);
        self.1.set(left.ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, "a header is too long"))?);
        Ok(length)
    }
}

fn exact_time(entry: &mut tar::Entry<'_, impl Read>) -> Option<i64> {
    let mut records = entry.pax_extensions().ok()??.flatten();
    let seconds = records.find(|record| record.key() == Ok("mtime"))?.value().ok()?;
    format!("{seconds}s").parse::<SignedDuration>().ok()?.as_nanos().try_into().ok()
}

/// Calls `each` with every member and its bytes. The archive comes from a taker and is not trusted, so names are checked.
pub fn read<E: From<io::Error>>(
    compressed: impl Read,
    mut each: impl FnMut(Member, &mut dyn Read) -> Result<(), E>,
) -> Result<(), E> {
    let damaged = |why: String| io::Error::new(io::ErrorKind::InvalidData, why);
    let allowance = Cell::new(HEADER_BYTES);
    let mut archive = tar::Archive::new(Limited(zstd::Decoder::new(compressed)?, &allowance));
    for entry in archive.entries()? {
        let mut entry = entry?;
        let mut name = file_name::encode(OsStr::from_bytes(&entry.path_bytes()));
        name.truncate(name.trim_end_matches('/').len());
        crate::id::check_inside(&name).map_err(|error| damaged(error.0))?;
        match entry.header().entry_type() {
            EntryType::Directory => name.push('/'),
            EntryType::Regular => {}
            _ => return Err(damaged(format!("{name} in the archive is neither a file nor a folder")).into()),
        }
        let (size, mode) = (entry.size(), entry.header().mode()? & 0o777);
        allowance.set(size);
        each(Member { name, size, mode, modified: exact_time(&mut entry) }, &mut entry)?;
        io::copy(&mut entry, &mut io::sink())?;
        allowance.set(HEADER_BYTES);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn members_keep_their_names_modes_and_times() {
        let long = format!("{}/\u{10FEE9}\n", "d".repeat(200));
        let members = [(&*long, 2, 1_700_000_000_123_456_789), ("empty/", 0, -1_500_000_000)]
            .map(|(name, size, time)| Member { name: name.into(), size, mode: 0o751, modified: Some(time) });
        let mut writer = Writer::new(Vec::new()).unwrap();
        members.iter().for_each(|member| writer.add(member, io::repeat(7).take(member.size)).unwrap());
        let (mut found, mut bytes) = (Vec::new(), Vec::new());
        let reading = read(&writer.finish().unwrap()[..], |member, content| {
            found.push(member);
            content.read_to_end(&mut bytes).map(drop)
        });
        reading.unwrap();
        assert_eq!((found, bytes), (members.to_vec(), vec![7, 7]));
    }

    #[test]
    fn an_endless_name_is_not_read() {
        let mut writer = Writer::new(Vec::new()).unwrap();
        writer
            .add(&Member { name: "n".repeat(1 << 20), size: 0, mode: 0, modified: None }, io::empty())
            .unwrap();
        let error = read(&writer.finish().unwrap()[..], |_, _| io::Result::Ok(())).unwrap_err();
        assert!(error.to_string().contains("too long"), "{error}");
    }
}
