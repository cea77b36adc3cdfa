//! Exposes the parsers of users' files to the fuzzer, without touching the file system.

use super::definitions::command_lines;
use super::draft::Draft;
use super::splitter::{Layout, Records, Splitter};
use super::steps::{self, ParsedStep};
use super::{ranges, table};
use crate::{Axis, JobSpec, Workflow};
use space_model::list::ListDecoder;
use space_model::text;

const ORIGIN: &str = "the input";
/// How many of a sweep's jobs are expanded.
const FILLED: usize = 4;

fn as_sweep(axis: Axis) -> Option<()> {
    let draft = Draft { spec: JobSpec::shell("echo {} {id} {dose/.} {#}").sweep(axis), ..Draft::default() };
    draft.check().ok()?;
    draft.spec.check().ok()?;
    draft.spec.jobs(1).take(FILLED).for_each(drop);
    Some(())
}

fn as_list(bytes: &[u8], is_null: bool) -> Option<()> {
    let (mut list, mut values) = (ListDecoder::new(None, is_null).ok()?, Vec::new());
    let mut add = |_, value: &str| values.push(value.to_owned());
    list.push(bytes, &mut add).and_then(|()| list.finish(add)).ok()?;
    as_sweep(Axis::list("", values))
}

fn as_pieces(bytes: &[u8], records: Records, header: u64) -> Option<()> {
    let text =
        super::compression::unpacked(Box::new(std::io::Cursor::new(bytes.to_vec())), ORIGIN.as_ref()).ok()?;
    let mut splitter = Splitter::new(
        text,
        ORIGIN,
        Layout { is_unsure: header == 0, records, size: 2, header, separators: b"," },
    )
    .ok()?;
    while splitter.write_piece(&mut std::io::sink()).ok()? {}
    Some(())
}

/// The steps' options could name files, so each step gets a plain job in their place.
fn as_workflow(bytes: &[u8]) -> Option<()> {
    let mut workflow = Workflow::new();
    for ParsedStep { mut step, options } in steps::read(bytes, ORIGIN).ok()?.1 {
        step.jobs.extend(options.map(|_| JobSpec::program("true")));
        workflow.steps.push(step);
    }
    workflow.compile().ok().map(drop)
}

/// For fuzzing: reads the bytes as a table, a list, a range, commands, a file to split and a TOML workflow.
/// Some if any of the readers accepts them.
pub fn read_as_sweep_source(bytes: &[u8]) -> Option<()> {
    let decoded = text::decode(bytes, None).ok();
    let (text, is_used) = (decoded.as_deref(), |name: &str| ["id", "dose"].contains(&name));
    let readings = [
        text.and_then(|text| as_sweep(table::read(text, &is_used, &drop).ok()?)),
        as_list(bytes, false),
        as_list(bytes, true),
        text.and_then(|text| as_sweep(ranges::read("", text).ok()?)),
        text.and_then(|text| command_lines(text, ORIGIN).ok().map(drop)),
        super::workbook::read(bytes, None, &is_used, &drop).ok().and_then(as_sweep),
        as_pieces(bytes, Records::Fasta, 0),
        as_pieces(bytes, Records::Fastq, 0),
        as_pieces(bytes, Records::Lines, 1),
        as_workflow(bytes),
    ];
    readings.into_iter().flatten().next()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_count_as_read_if_any_reader_accepts_them() {
        assert_eq!(read_as_sweep_source(b"id,dose\n1,2\n"), Some(()));
        assert_eq!(as_workflow(b"[[step]]\nname = 'a'\ncommand = 'date'\n"), Some(()));
        // The magic number of gzip, followed by bytes that are no gzip and make the whole invalid UTF-8.
        assert_eq!(read_as_sweep_source(b"\x1f\x8b\xc3\xa4\xc3\xa4"), None);
    }
}
