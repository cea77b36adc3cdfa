//! Unpacks gzip, bzip2, xz and zstd while they are read. The first bytes tell the format, so a pipe needs no name.

use space_model::{Invalid, invalid};
use std::io::{self, Cursor, Read};
use std::path::Path;

pub type Reader = Box<dyn Read + Send>;

#[derive(Clone, Copy)]
enum Format {
    Gzip,
    Bzip2,
    Xz,
    Zstd,
}

impl Format {
    fn name(self) -> &'static str {
        match self {
            Self::Gzip => "gzip",
            Self::Bzip2 => "bzip2",
            Self::Xz => "xz",
            Self::Zstd => "zstd",
        }
    }
}

/// The first bytes of each format. `?` stands for any byte.
const SIGNATURES: [(&[u8], Format); 6] = [
    (b"\x1f\x8b", Format::Gzip),
    (b"BZh?1AY&SY", Format::Bzip2),
    // An empty file has no block, and starts with the mark of its end.
    (b"BZh?\x17\x72\x45\x38\x50\x90", Format::Bzip2),
    (b"\xfd7zXZ\0", Format::Xz),
    (b"\x28\xb5\x2f\xfd", Format::Zstd),
    // pzstd starts with a frame that decoders skip.
    (b"?\x2a\x4d\x18", Format::Zstd),
];

/// The first bytes of formats that are not unpacked, with their names.
const OTHER_SIGNATURES: [(&[u8], &str); 9] = [
    (b"\x5d\0\0", "lzma"),
    (b"\x04\x22\x4d\x18", "lz4"),
    (b"\x02\x21\x4c\x18", "lz4"),
    (b"\x1f\x9d", "compress"),
    (b"LZIP\x01", "lzip"),
    (b"\x89LZO\0", "lzop"),
    (b"7z\xbc\xaf\x27\x1c", "7-Zip"),
    (b"Rar!\x1a\x07", "RAR"),
    (b"\xff\x06\0\0sNaPpY", "Snappy"),
];

/// Whether the bytes agree with the signature, as far as both go.
fn fits(signature: &[u8], start: &[u8]) -> bool {
    signature.iter().zip(start).all(|(wanted, byte)| *wanted == b'?' || wanted == byte)
}

/// The name of the compression that a file with these first bytes has.
pub fn compression_of(start: &[u8]) -> Option<&'static str> {
    let mut all =
        SIGNATURES.map(|(signature, format)| (signature, format.name())).into_iter().chain(OTHER_SIGNATURES);
    all.find(|(signature, _)| start.len() >= signature.len() && fits(signature, start)).map(|(_, name)| name)
}

/// For the first bytes of a list or table, which is never unpacked.
pub fn check_not_compressed(start: &[u8]) -> Result<(), Invalid> {
    match compression_of(start) {
        Some(name) => invalid!("it is compressed with {name}; unpack it first"),
        None => Ok(()),
    }
}

/// The empty block with which bgzip ends a file. Bytes 12 and 13 are the same in all its blocks.
const BGZF_END: &[u8; 28] = b"\x1f\x8b\x08\x04\0\0\0\0\0\xff\x06\0BC\x02\0\x1b\0\x03\0\0\0\0\0\0\0\0\0";

/// Reads no more bytes into `start` than it needs to decide, since a pipe may be slow.
fn detect(input: &mut Reader, start: &mut Vec<u8>) -> io::Result<Option<Format>> {
    loop {
        match SIGNATURES.iter().find(|(signature, _)| fits(signature, start)) {
            None => return Ok(None),
            Some((signature, format)) if start.len() >= signature.len() => return Ok(Some(*format)),
            Some(_) if input.take(1).read_to_end(start)? == 0 => return Ok(None),
            Some(_) => {}
        }
    }
}

/// Gives the input's own bytes, or the unpacked ones if it is compressed. Several members are read as one.
pub fn unpacked(mut input: Reader, path: &Path) -> io::Result<Reader> {
    let mut start = Vec::new();
    let Some(format) = detect(&mut input, &mut start)? else {
        // A short text can start like a signature too, so only the name tells.
        if unpacked_name(path) != path && SIGNATURES.iter().any(|(signature, _)| fits(signature, &start)) {
            return Err(io::Error::other("its compressed data is cut off; copy or make the file again"));
        }
        return Ok(Box::new(Cursor::new(start).chain(input)));
    };
    input.by_ref().take(14 - start.len() as u64).read_to_end(&mut start)?;
    let is_bgzf = start.starts_with(&BGZF_END[..4]) && start.ends_with(b"BC");
    let input = Cursor::new(start).chain(input);
    let name = if is_bgzf { "bgzip" } else { format.name() };
    let decoder: Reader = match format {
        Format::Gzip if is_bgzf => {
            Box::new(flate2::read::MultiGzDecoder::new(Bgzf { input, last: Vec::new() }))
        }
        Format::Gzip => Box::new(flate2::read::MultiGzDecoder::new(input)),
        Format::Bzip2 => Box::new(bzip2::read::MultiBzDecoder::new(input)),
        Format::Xz => Box::new(liblzma::read::XzDecoder::new_multi_decoder(input)),
        Format::Zstd => {
            let mut decoder = zstd::Decoder::new(input)?;
            // The default refuses files from `zstd --long=31`.
            decoder.window_log_max(31)?;
            Box::new(decoder)
        }
    };
    Ok(Box::new(Unpacking { name, decoder }))
}

/// The path without the ending of a compressed file, as in `reads.fq` for `reads.fq.gz`.
pub fn unpacked_name(path: &Path) -> &Path {
    let endings = ["gz", "bgz", "bz2", "xz", "zst", "zstd"];
    let is_packed =
        path.extension().is_some_and(|ending| endings.iter().any(|known| ending.eq_ignore_ascii_case(known)));
    path.file_stem().filter(|_| is_packed).map_or(path, Path::new)
}

/// Words a decoder's errors for users.
struct Unpacking {
    name: &'static str,
    decoder: Reader,
}

impl Read for Unpacking {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.decoder.read(buffer).map_err(|error| match error.raw_os_error() {
            Some(_) => error,
            None => io::Error::other(format!(
                "its {} data is cut off or damaged ({error}); copy or make the file again",
                self.name
            )),
        })
    }
}

/// Checks that a bgzip file has its last block. An interrupted bgzip leaves whole blocks, which are valid gzip.
struct Bgzf<R> {
    input: R,
    last: Vec<u8>,
}

impl<R: Read> Read for Bgzf<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.input.read(buffer)?;
        if length == 0 && !buffer.is_empty() && self.last != BGZF_END {
            return Err(io::Error::other("the block that marks its end is missing"));
        }
        self.last.extend_from_slice(&buffer[length.saturating_sub(BGZF_END.len())..length]);
        self.last.drain(..self.last.len().saturating_sub(BGZF_END.len()));
        Ok(length)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn all(mut reader: impl Read) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        reader.read_to_end(&mut bytes).map(|_| bytes)
    }

    fn unpack(bytes: &[u8]) -> io::Result<Vec<u8>> {
        all(unpacked(Box::new(Cursor::new(bytes.to_vec())), Path::new("-"))?)
    }

    fn packed(text: &[u8]) -> [Vec<u8>; 4] {
        [
            all(flate2::read::GzEncoder::new(text, Default::default())),
            all(bzip2::read::BzEncoder::new(text, Default::default())),
            all(liblzma::read::XzEncoder::new(text, 1)),
            zstd::encode_all(text, 1),
        ]
        .map(Result::unwrap)
    }

    #[test]
    fn all_members_are_read_and_a_cut_inside_one_is_an_error() {
        for ((empty, one), two) in packed(b"").into_iter().zip(packed(b"one\n")).zip(packed(b"two\n")) {
            let whole = [&empty[..], &one, &two].concat();
            assert_eq!(unpack(&whole).unwrap(), b"one\ntwo\n");
            for length in (empty.len() + 1..whole.len()).filter(|length| *length != empty.len() + one.len()) {
                let error = unpack(&whole[..length]).expect_err(&format!("{length} of {whole:x?}"));
                assert!(error.to_string().contains("cut off"), "{error}");
            }
        }
        let skipped = [b"\x50\x2a\x4d\x18\x01\0\0\0x", &packed(b"one\n")[3][..]].concat();
        assert_eq!(unpack(&skipped).unwrap(), b"one\n");
    }

    #[test]
    fn a_bgzip_file_needs_its_last_block() {
        let header = flate2::GzBuilder::new().extra(*b"BC\x02\0\0\0");
        let block = all(header.read(&b"one\n"[..], Default::default())).unwrap();
        assert_eq!(unpack(&[&block[..], BGZF_END].concat()).unwrap(), b"one\n");
        assert!(unpack(&block).unwrap_err().to_string().contains("marks its end"));
    }

    #[test]
    fn a_text_that_starts_like_a_signature_stays_as_it_is() {
        for text in ["", "B", "BZh9 is a word\n", "1*M\n"] {
            assert_eq!(unpack(text.as_bytes()).unwrap(), text.as_bytes());
        }
    }
}
