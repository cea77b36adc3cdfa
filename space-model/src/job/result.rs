//! What a taker reports when an attempt ends.

use crate::id::{check_inside, is_hash};
use crate::spec::{Source, is_default};
use crate::{Invalid, invalid, limits};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

const REASON_BYTES: usize = 2000;

/// Why an attempt did not succeed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Cause {
    /// The program exited with a code other than 0.
    Exit,
    Signal,
    Time,
    Memory,
    /// The job exceeded a limit other than time or memory.
    Limit,
    /// A declared output is missing.
    Output,
    /// The program exited with 0, but its output matches one of the job's rules.
    Exception,
    /// The program could not be started.
    Start,
    Staging,
    /// The lease expired, or the taker died while it held the job.
    Lost,
    /// The taker gave the job back.
    Released,
    Cancelled,
    /// Another attempt's result was accepted for the job.
    Superseded,
    /// A cause that only a later version knows.
    #[serde(other)]
    Other,
}

impl Cause {
    /// Whether the job itself failed. Only such failures count against its `retries`.
    pub fn is_own(self) -> bool {
        use Cause::*;
        matches!(self, Exit | Signal | Time | Memory | Limit | Output | Exception | Other)
    }

    /// Whether the site failed to start or stage the job.
    #[doc(hidden)]
    pub fn is_site_fault(self) -> bool {
        matches!(self, Self::Start | Self::Staging)
    }
}

/// The content of an output stream or a file. Small content is inline, and large content is referred to by its hash.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(default)]
#[non_exhaustive]
pub struct Content {
    pub size: u64,
    /// The SHA-256 under which the server stores it.
    #[serde(skip_serializing_if = "is_default")]
    pub hash: Option<String>,
    /// The bytes, in Base64. A reply includes them only if the request has `data=true`.
    #[cfg_attr(feature = "openapi", schema(value_type = Option<String>))]
    #[serde(skip_serializing_if = "is_default", with = "data")]
    pub data: Option<Bytes>,
    /// Bytes that were cut off at the taker's limit.
    #[serde(skip_serializing_if = "is_default")]
    pub dropped: u64,
    /// A file's permissions.
    #[serde(skip_serializing_if = "is_default")]
    pub mode: Option<u32>,
    /// When a file was last changed, in nanoseconds since 1970.
    #[serde(skip_serializing_if = "is_default")]
    pub modified: Option<i64>,
    /// If above 0, the file is a `.tar.zst` archive with this many of the job's files and folders, which were too many to list.
    #[serde(skip_serializing_if = "is_default")]
    pub packed: u64,
    /// Set while the file is only at the site of this name. A download then waits until the site has sent it.
    #[serde(skip_serializing_if = "is_default")]
    pub kept_at: Option<String>,
}

impl Content {
    pub fn inline(data: impl Into<Bytes>) -> Self {
        let data = data.into();
        Self { size: data.len() as u64, data: Some(data), ..Self::default() }
    }

    #[doc(hidden)]
    pub fn stored(hash: String, size: u64) -> Self {
        Self { size, hash: Some(hash), ..Self::default() }
    }

    #[doc(hidden)]
    pub fn is_upload(&self) -> bool {
        self.hash.is_some() && self.kept_at.is_none()
    }

    /// The source that gives these bytes to another job as an input.
    pub fn source(self) -> Source {
        match self.hash {
            Some(hash) => Source::File { hash, mode: self.mode },
            None => Source::Inline { bytes: self.data.unwrap_or_default().into(), mode: self.mode },
        }
    }

    fn check(&self) -> Result<(), Invalid> {
        match (&self.hash, &self.data) {
            (Some(hash), None) if is_hash(hash) => Ok(()),
            (None, Some(data)) if data.len() <= limits::INLINE_BYTES && data.len() as u64 == self.size => {
                Ok(())
            }
            _ => invalid!(
                "an output needs its size, and either a hash or at most {} bytes of data",
                limits::INLINE_BYTES
            ),
        }
    }
}

/// How an attempt ended. It succeeded if the exit code is 0 and there is no cause.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(default)]
#[non_exhaustive]
pub struct JobResult {
    #[serde(skip_serializing_if = "is_default")]
    pub exit_code: Option<i32>,
    #[serde(skip_serializing_if = "is_default")]
    pub signal: Option<i32>,
    #[serde(skip_serializing_if = "is_default")]
    pub cause: Option<Cause>,
    #[serde(skip_serializing_if = "is_default")]
    pub reason: Option<String>,
    /// The name of the job's rule that matched. If this is set, the rules are not applied to the result again.
    #[serde(skip_serializing_if = "is_default")]
    pub exception: Option<String>,
    /// For a failure, the last lines of standard error, if that stream is not inline in the result.
    #[serde(skip_serializing_if = "is_default")]
    pub stderr_end: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub site_job_id: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub run_seconds: Option<f64>,
    #[serde(skip_serializing_if = "is_default")]
    pub cpu_seconds: Option<f64>,
    #[serde(skip_serializing_if = "is_default")]
    pub peak_memory: Option<u64>,
    /// How many processes a job with a range of them has had.
    #[serde(skip_serializing_if = "is_default")]
    pub processes: Option<u64>,
    #[serde(skip_serializing_if = "is_default")]
    pub stdout: Option<Content>,
    #[serde(skip_serializing_if = "is_default")]
    pub stderr: Option<Content>,
    #[serde(skip_serializing_if = "is_default")]
    pub files: BTreeMap<String, Content>,
    /// The id of the site's store that has the files with `kept_at`.
    #[serde(skip_serializing_if = "is_default")]
    pub store: Option<String>,
    /// The attempt has failed, and the job's undo has then succeeded.
    #[serde(skip_serializing_if = "is_default")]
    pub is_undone: bool,
}

impl JobResult {
    pub fn exited(code: i32) -> Self {
        Self { exit_code: Some(code), ..Self::default() }
    }

    pub fn failure(cause: Cause, reason: impl Into<String>) -> Self {
        Self { cause: Some(cause), reason: Some(reason.into()), ..Self::default() }
    }

    /// The exit status as a shell reports it: the exit code, or 128 plus the signal's number.
    #[doc(hidden)]
    pub fn status(&self) -> Option<i32> {
        self.signal.map(|signal| signal.saturating_add(128)).or(self.exit_code)
    }

    /// The last lines of standard error, whether or not that stream is inline.
    #[doc(hidden)]
    pub fn stderr_tail(&self) -> Option<String> {
        let inline = self.stderr.as_ref().and_then(|stderr| end_of(stderr.data.as_deref()?));
        inline.or_else(|| self.stderr_end.clone())
    }

    /// The reason, without the path at which the taker keeps the job's folder.
    #[doc(hidden)]
    pub fn bare_reason(&self) -> &str {
        let reason = self.reason.as_deref().unwrap_or_default();
        reason.split_once(super::KEPT_AT).map_or(reason, |(reason, _)| reason)
    }

    /// Marks the attempt as failed, unless it already has a cause.
    #[doc(hidden)]
    pub fn fail(&mut self, cause: Cause, reason: impl Into<String>) {
        if self.cause.is_none() {
            self.cause = Some(cause);
            self.reason.get_or_insert_with(|| reason.into());
        }
    }

    /// Replaces a success or the job's own failure with a fault of the site, which may well have caused that failure.
    #[doc(hidden)]
    pub fn blame_site(&mut self, cause: Cause, reason: impl Into<String>) {
        if self.cause.is_none_or(Cause::is_own) {
            (self.cause, self.reason, self.exception) = (Some(cause), Some(reason.into()), None);
        }
    }

    /// Sets the cause and reason for a non-zero exit code, a signal or a truncated stream, and shortens overlong texts.
    #[doc(hidden)]
    pub fn judge(&mut self) {
        match (self.signal, self.exit_code) {
            _ if self.exception.is_some() => {}
            (Some(signal), _) => self.fail(Cause::Signal, format!("killed by {}", signal_name(signal))),
            (None, Some(code)) if code != 0 => self.fail(Cause::Exit, format!("exited with code {code}")),
            _ => {}
        }
        let streams = [("stdout", &self.stdout), ("stderr", &self.stderr)];
        let is_cut = |stream: &Option<Content>| stream.as_ref().is_some_and(|content| content.dropped > 0);
        if let Some(name) = streams.iter().find_map(|(name, stream)| is_cut(stream).then_some(*name)) {
            let reason =
                format!("its {name} was cut at the taker's max_output; raise that, or write to a file");
            self.fail(Cause::Limit, reason);
        }
        for text in self
            .reason
            .iter_mut()
            .chain(&mut self.site_job_id)
            .chain(&mut self.exception)
            .chain(&mut self.stderr_end)
        {
            text.truncate(text.floor_char_boundary(REASON_BYTES));
        }
    }

    #[doc(hidden)]
    pub fn contents(&self) -> impl Iterator<Item = &Content> {
        self.stdout.iter().chain(&self.stderr).chain(self.files.values())
    }

    #[doc(hidden)]
    pub fn contents_mut(&mut self) -> impl Iterator<Item = &mut Content> {
        self.stdout.iter_mut().chain(&mut self.stderr).chain(self.files.values_mut())
    }

    /// The outputs that must be in the server's file store.
    #[doc(hidden)]
    pub fn uploads(&self) -> impl Iterator<Item = &Content> {
        self.contents().filter(|content| content.is_upload())
    }

    /// The approximate size of this result in a message, in bytes.
    #[doc(hidden)]
    pub fn weight(&self) -> usize {
        let contents =
            self.contents().map(|content| 100 + content.data.as_ref().map_or(0, |data| data.len() * 4 / 3));
        let in_json =
            |text: &str| text.len() + 5 * text.matches(|c| c < ' ' || c == '"' || c == '\\').count();
        256 + self
            .files
            .keys()
            .chain(self.files.values().filter_map(|file| file.kept_at.as_ref()))
            .chain(&self.reason)
            .chain(&self.stderr_end)
            .map(|text| in_json(text))
            .chain(contents)
            .sum::<usize>()
    }

    #[doc(hidden)]
    pub fn check(&self) -> Result<(), Invalid> {
        if self.exit_code.is_none() && self.signal.is_none() && self.cause.is_none() {
            invalid!("a result needs an exit code, as in {{\"exit_code\":0}}");
        } else if self.files.len() > limits::FILES_PER_JOB || self.weight() > limits::PAGE_BYTES {
            invalid!(
                "a result has at most {} files, whose list takes at most {} bytes; pack them into an archive",
                limits::FILES_PER_JOB,
                limits::PAGE_BYTES
            );
        }
        self.files.keys().try_for_each(|name| check_inside(name))?;
        self.store
            .iter()
            .chain(self.files.values().filter_map(|file| file.kept_at.as_ref()))
            .try_for_each(|id| crate::id::check_name("name of a site or store", id))?;
        let streams = self.stdout.iter().chain(&self.stderr);
        let ordinary = |file: &&Content| self.store.is_none() || file.hash.is_none() || file.packed > 0;
        if streams.chain(self.files.values().filter(ordinary)).any(|content| content.kept_at.is_some()) {
            invalid!("only a file with a hash can be kept at a site, and the result must name the store");
        }
        self.contents().try_for_each(Content::check)
    }
}

/// The last lines of an output, as text.
pub fn end_of(output: &[u8]) -> Option<String> {
    let mut end = &output[output.len().saturating_sub(limits::STDERR_END_BYTES)..];
    let first_break = end.trim_ascii_end().iter().position(|byte| *byte == b'\n');
    if let Some(position) = first_break.filter(|_| end.len() < output.len()) {
        end = &end[position + 1..];
    }
    Some(String::from_utf8_lossy(end.trim_ascii_end()).into_owned()).filter(|text| !text.is_empty())
}

/// The name of a signal as Linux numbers them.
pub fn signal_name(signal: i32) -> String {
    const NAMES: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";
    let name = (1..).zip(NAMES.split(' ')).find(|(number, _)| *number == signal);
    name.map_or_else(|| format!("signal {signal}"), |(_, name)| format!("SIG{name}"))
}

/// Serializes bytes as Base64 in JSON, and raw in binary formats.
mod data {
    use base64::prelude::{BASE64_STANDARD, Engine};
    use bytes::Bytes;
    use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};

    pub fn serialize<S: Serializer>(data: &Option<Bytes>, serializer: S) -> Result<S::Ok, S::Error> {
        match serializer.is_human_readable() {
            true => data.as_ref().map(|data| BASE64_STANDARD.encode(data)).serialize(serializer),
            false => data.serialize(serializer),
        }
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Bytes>, D::Error> {
        if !deserializer.is_human_readable() {
            return Option::deserialize(deserializer);
        }
        let text = Option::<String>::deserialize(deserializer)?;
        text.map(|text| BASE64_STANDARD.decode(text).map(Bytes::from).map_err(Error::custom)).transpose()
    }
}
