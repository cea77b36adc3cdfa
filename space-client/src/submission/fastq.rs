//! Checks FASTQ line by line, and finds where its reads end. A quality line may start with `@` or `+`, so only the lengths tell.

use crate::Invalid;
use space_model::invalid;

/// What a part of a line is.
#[derive(PartialEq, Eq)]
pub enum Role {
    /// A blank line between reads.
    Gap,
    ReadStart,
    Inside,
    ReadEnd,
}

#[derive(Default, Clone, Copy, PartialEq, Eq)]
enum Section {
    #[default]
    Gap,
    Name,
    Bases,
    Plus,
    Qualities,
}

/// The read that is being checked. Its bases may be wrapped over several lines, and then so may its qualities.
#[derive(Default)]
pub struct Fastq {
    section: Section,
    first_line: u64,
    bases: usize,
    qualities: usize,
    /// How many more lines the qualities may take.
    lines_left: u64,
}

impl Fastq {
    pub fn is_between_reads(&self) -> bool {
        self.section == Section::Gap
    }

    /// Takes the next part of the line with this number.
    pub fn add(
        &mut self,
        part: &[u8],
        line: u64,
        (starts_line, ends_line): (bool, bool),
    ) -> Result<Role, Invalid> {
        let first = part.first().copied().filter(|_| starts_line);
        let letters = || part.iter().filter(|byte| **byte > b' ').count();
        let mut role = Role::Inside;
        match (self.section, first) {
            (Section::Gap, Some(b'@')) => {
                *self = Self { section: Section::Name, first_line: line, ..Self::default() };
                role = Role::ReadStart;
            }
            (Section::Gap, _) if letters() == 0 => return Ok(Role::Gap),
            (Section::Gap, Some(b'>')) if self.first_line == 0 => {
                invalid!("a FASTQ read starts with @, and this looks like FASTA; use --split-fasta")
            }
            (Section::Gap, _) => invalid!("a FASTQ read starts with a line like @name; {FIX}"),
            (Section::Bases, Some(b'@')) => {
                invalid!("the read of line {} has no line that starts with +; {FIX}", self.first_line)
            }
            (Section::Bases, Some(b'+')) if self.lines_left == 0 => {
                invalid!("the read of line {} has no line of bases; {FIX}", self.first_line)
            }
            (Section::Bases, Some(b'+')) => self.section = Section::Plus,
            (Section::Bases, _) => {
                self.bases += letters();
                self.lines_left += u64::from(starts_line);
            }
            (Section::Qualities, _) => {
                self.qualities += letters();
                self.lines_left -= u64::from(starts_line);
            }
            (Section::Name | Section::Plus, _) => {}
        }
        match self.section {
            _ if !ends_line => {}
            Section::Name => self.section = Section::Bases,
            Section::Plus => self.section = Section::Qualities,
            Section::Qualities if self.qualities == self.bases => {
                (self.section, role) = (Section::Gap, Role::ReadEnd);
            }
            Section::Qualities if self.qualities > self.bases || self.lines_left == 0 => invalid!(
                "the read of line {} has {} bases but {} qualities; {FIX}",
                self.first_line,
                self.bases,
                self.qualities
            ),
            _ => {}
        }
        Ok(role)
    }

    /// Checks that the file may end here.
    pub fn finish(&self) -> Result<(), Invalid> {
        // The last line of a read without bases is empty, and so is lost with the file's last line end.
        if self.is_between_reads() || self.section == Section::Qualities && self.bases == 0 {
            return Ok(());
        }
        invalid!("the file ends inside the read of line {}; {FIX}", self.first_line)
    }
}

const FIX: &str = "if the file is cut off or damaged, copy or make it again";

/// The name in a read's first line, without its comment.
pub fn read_name(line: &[u8]) -> &[u8] {
    line.split(u8::is_ascii_whitespace).next().unwrap_or_default()
}
