//! Downloads inputs and uploads outputs over HTTP. Stalled and failed transfers are retried.

use super::hosts::{Forbidden, Hosts, proxies};
use crate::error::JobError;
use futures_util::TryStreamExt;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC};
use reqwest::header::{
    CACHE_CONTROL, CONTENT_LENGTH, CONTENT_RANGE, DATE, ETAG, HeaderValue, IF_NONE_MATCH, IF_RANGE,
    LAST_MODIFIED, RANGE,
};
use reqwest::{Client, ClientBuilder, Response, StatusCode, Url, redirect};
use space_client::Backoff;
use std::sync::Arc;
use std::time::Duration;
use tokio::fs::File;
use tokio::io::{AsyncSeekExt, AsyncWriteExt};
use tokio::sync::Notify;
use tokio::time::timeout;

pub const NOT_IN_A_NAME: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');
const STALL: Duration = Duration::from_secs(60);
const TRIES: u32 = 7;

impl From<reqwest::Error> for JobError {
    fn from(error: reqwest::Error) -> Self {
        let is_transient = !error.is_redirect()
            && !error.is_builder()
            && error
                .status()
                .is_none_or(|status| status.is_server_error() || matches!(status.as_u16(), 408 | 429));
        let error = error.without_url();
        let cause = space_model::text::root_cause(&error);
        if cause.to_string().contains("invalid peer certificate") {
            return Self::Transfer(format!("{cause}; the site can name further authorities with --ca"));
        }
        (if is_transient && !cause.is::<Forbidden>() { Self::Transient } else { Self::Transfer })(
            cause.to_string(),
        )
    }
}

impl From<tokio::time::error::Elapsed> for JobError {
    fn from(_: tokio::time::error::Elapsed) -> Self {
        Self::Transient("the transfer stalled".into())
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    Get,
    Put,
}

/// Converts an unsuccessful response into a failure.
fn refusal(response: Response) -> JobError {
    let unexpected = |response: Response| JobError::Transfer(format!("HTTP {}", response.status()));
    response.error_for_status().map_or_else(JobError::from, unexpected)
}

pub fn client(hosts: Hosts, ca: Option<&str>, direction: Direction) -> reqwest::Result<Client> {
    builder(hosts, ca, direction)?.build()
}

fn builder(hosts: Hosts, ca: Option<&str>, direction: Direction) -> reqwest::Result<ClientBuilder> {
    let authorities = reqwest::Certificate::from_pem_bundle(ca.unwrap_or_default().as_bytes())?;
    let builder =
        authorities.into_iter().fold(Client::builder().http1_only(), ClientBuilder::add_root_certificate);
    // Some hosts refuse a client without a user agent. A referrer would reveal a signed URL to the next host.
    let builder = builder
        .user_agent(concat!("job-taker/", env!("CARGO_PKG_VERSION")))
        .referer(false)
        .dns_resolver(Arc::new(hosts.clone()));
    if direction == Direction::Put {
        // A 303 would be followed with a GET, whose success says nothing about the file.
        return Ok(builder.redirect(redirect::Policy::none()));
    }
    // A proxy bypasses our resolver, so check the addresses here. That blocks, but a redirect policy cannot be async.
    let allow = move |url: &Url| {
        hosts.allow(url).and_then(|()| proxies().take(1).try_for_each(|_| hosts.allow_resolved(url)))
    };
    let policy = redirect::Policy::custom(move |attempt| match allow(attempt.url()) {
        Ok(()) if attempt.previous().len() < 10 => attempt.follow(),
        Ok(()) => attempt.error("too many redirections"),
        Err(refusal) => attempt.error(refusal),
    });
    Ok(builder.redirect(policy))
}

/// Pauses before the next try, or gives up.
async fn after(failure: JobError, tries: &mut u32, backoff: &mut Backoff) -> Result<(), JobError> {
    *tries += 1;
    match failure {
        JobError::Transient(_) if *tries < TRIES => tokio::time::sleep(4 * backoff.pause()).await,
        failure => return Err(failure),
    }
    Ok(())
}

/// Identifies the content behind a URL.
#[derive(Clone, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Version {
    etag: String,
    /// Where the URL has led, since an ETag holds only for that place. The query is left out, as it often has a signature.
    place: String,
}

fn place(response: &Response) -> String {
    format!("{}{}", response.url().origin().ascii_serialization(), response.url().path())
}

/// None if the response must not be cached.
fn version(response: &Response) -> Option<Version> {
    let header = |name| response.headers().get(name).and_then(|value| value.to_str().ok());
    let etag = header(ETAG).filter(|tag| !tag.starts_with("W/"))?;
    // Many servers make the ETag of a file's size and time in seconds, so it can stay the same if the file changes right now.
    let is_fresh = header(LAST_MODIFIED).is_some_and(|time| Some(time) == header(DATE));
    let is_forbidden =
        header(CACHE_CONTROL).is_some_and(|rules| rules.to_ascii_lowercase().contains("no-store"));
    (response.status() == StatusCode::OK && !is_fresh && !is_forbidden)
        .then(|| Version { etag: etag.into(), place: place(response) })
}

/// What a download is given, and what it finds.
#[derive(Default)]
pub struct Download {
    /// The most bytes.
    pub most: Option<u64>,
    /// The version that the caller has already.
    pub known: Option<Version>,
    /// Keeps other jobs from fetching the same file. It is released as soon as the file proves to have no version.
    pub lock: Option<std::fs::File>,
    pub received: u64,
    pub version: Option<Version>,
    /// What a resumed download must match.
    pub validator: Option<HeaderValue>,
}

/// Downloads into an empty file, and returns it rewound. None if the known version is still current.
pub async fn get(
    client: &Client,
    url: &Url,
    file: std::fs::File,
    download: &mut Download,
) -> Result<Option<std::fs::File>, JobError> {
    let (mut tries, mut backoff, mut file) =
        (0, Backoff::up_to(Duration::from_secs(5)), File::from_std(file));
    while let Err(failure) = receive(client, url, &mut file, download).await {
        after(failure, &mut tries, &mut backoff).await?;
    }
    file.rewind().await?;
    Ok(Some(file.into_std().await).filter(|_| download.known.is_none()))
}

/// Whether a response's range is all of a file from this byte on.
fn is_rest(response: &Response, from: u64) -> Option<bool> {
    let range = response.headers().get(CONTENT_RANGE)?.to_str().ok()?;
    let (last, size) = range.strip_prefix(&format!("bytes {from}-"))?.split_once('/')?;
    Some(size == "*" || last.parse::<u64>().ok()?.checked_add(1)? == size.parse::<u64>().ok()?)
}

/// Makes one download attempt. It resumes an earlier one only if the server confirms that the file has not changed.
async fn receive(
    client: &Client,
    url: &Url,
    file: &mut File,
    Download { most, known, lock, received, version: found, validator }: &mut Download,
) -> Result<(), JobError> {
    let mut request = client.get(url.clone());
    if let Some(validator) = validator.clone().filter(|_| *received > 0) {
        request = request.header(RANGE, format!("bytes={received}-")).header(IF_RANGE, validator);
    } else if let Some(known) = known {
        request = request.header(IF_NONE_MATCH, &known.etag);
    }
    let mut response = timeout(STALL, request.send()).await??;
    match response.status() {
        StatusCode::NOT_MODIFIED if known.as_ref().is_some_and(|known| known.place == place(&response)) => {
            return Ok(());
        }
        StatusCode::NOT_MODIFIED if known.take().is_some() => {
            return Err(JobError::Transient("the URL now leads elsewhere".into()));
        }
        StatusCode::PARTIAL_CONTENT if is_rest(&response, *received) == Some(true) => *known = None,
        StatusCode::PARTIAL_CONTENT | StatusCode::RANGE_NOT_SATISFIABLE => {
            (*received, *validator) = (0, None);
            return Err(JobError::Transient("the server does not send the part that was asked for".into()));
        }
        status if status.is_success() => {
            *found = version(&response);
            // Some servers send the ETag but ignore the condition.
            if found.is_some() && found == known {
                return Ok(());
            }
            *known = None;
            lock.take_if(|_| found.is_none());
            let strong = response.headers().get(ETAG).filter(|tag| !tag.as_bytes().starts_with(b"W/"));
            (*received, *validator) = (0, strong.or(response.headers().get(LAST_MODIFIED)).cloned());
        }
        _ => return Err(refusal(response)),
    }
    file.set_len(*received).await?;
    file.seek(std::io::SeekFrom::Start(*received)).await?;
    let copied = async {
        while let Some(piece) = timeout(STALL, response.chunk()).await?? {
            if let Some(most) = most.filter(|most| *received + piece.len() as u64 > *most) {
                return Err(JobError::too_large(most));
            }
            file.write_all(&piece).await?;
            *received += piece.len() as u64;
        }
        Ok(())
    };
    let copied = copied.await;
    file.flush().await?;
    copied
}

/// With `keep`, a file that exists at the target is left as it is.
pub async fn put(client: &Client, url: &Url, file: &std::fs::File, keep: bool) -> Result<(), JobError> {
    let (mut tries, mut backoff) = (0, Backoff::up_to(Duration::from_secs(5)));
    loop {
        let failure = match send(client, url, file, keep).await {
            Ok(response)
                if response.status().is_success()
                    || keep && response.status() == StatusCode::PRECONDITION_FAILED =>
            {
                return Ok(());
            }
            Ok(response) if response.status().is_redirection() => JobError::Transfer(format!(
                "HTTP {}; an upload follows no redirection, so name the final address",
                response.status()
            )),
            Ok(response) => refusal(response),
            Err(failure) => failure,
        };
        after(failure, &mut tries, &mut backoff).await?;
    }
}

async fn send(client: &Client, url: &Url, file: &std::fs::File, keep: bool) -> Result<Response, JobError> {
    let mut file = File::from_std(file.try_clone()?);
    file.rewind().await?;
    let mut request = client.put(url.clone()).header(CONTENT_LENGTH, file.metadata().await?.len());
    if keep {
        request = request.header(IF_NONE_MATCH, "*");
    }
    let progress = Arc::new(Notify::new());
    let moved = progress.clone();
    let pieces =
        tokio_util::io::ReaderStream::with_capacity(file, 256 << 10).inspect_ok(move |_| moved.notify_one());
    let mut sending = std::pin::pin!(request.body(reqwest::Body::wrap_stream(pieces)).send());
    loop {
        tokio::select! {
            response = &mut sending => return Ok(response?),
            moved = timeout(STALL, progress.notified()) => moved?,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Write;
    use tokio::io::AsyncReadExt;
    use tokio::sync::mpsc;

    const WHOLE: &str = "200 OK\r\nContent-Length: 4\r\n\r\nabcd";

    /// A test server that gives each connection the next answer. Returns its URL and the requests in lower case.
    async fn serve(answers: &'static [&'static str]) -> (Url, mpsc::UnboundedReceiver<String>) {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/file?secret", listener.local_addr().unwrap()).parse().unwrap();
        let (seen, requests) = mpsc::unbounded_channel();
        tokio::spawn(async move {
            for answer in answers {
                let (mut stream, mut request) = (listener.accept().await.unwrap().0, String::new());
                while !request.ends_with(if request.starts_with("PUT") { "abcd" } else { "\r\n\r\n" }) {
                    request.push(stream.read_u8().await.unwrap().into());
                }
                seen.send(request.to_lowercase()).ok();
                let answer = format!("HTTP/1.1 {}", answer.replacen("\r\n", "\r\nConnection: close\r\n", 1));
                stream.write_all(answer.as_bytes()).await.unwrap();
            }
        });
        (url, requests)
    }

    fn direct(direction: Direction) -> Client {
        builder(Hosts::new(&crate::Site::default()), None, direction).unwrap().no_proxy().build().unwrap()
    }

    async fn download(url: &Url) -> Result<String, JobError> {
        let file = get(&direct(Direction::Get), url, tempfile::tempfile().unwrap(), &mut Download::default())
            .await?
            .unwrap();
        Ok(std::io::read_to_string(file).unwrap())
    }

    #[tokio::test]
    async fn a_redirection_does_not_pass_the_address_on() {
        let (url, mut requests) = serve(&["302 Found\r\nLocation: /other\r\n\r\n", WHOLE]).await;
        assert_eq!(download(&url).await.unwrap(), "abcd");
        requests.recv().await.unwrap();
        let second = requests.recv().await.unwrap();
        assert!(!second.contains("secret") && second.contains("user-agent: job-taker/"), "{second}");
    }

    #[tokio::test]
    async fn a_page_of_choices_is_not_taken_for_the_file() {
        let (url, _) = serve(&["300 Multiple Choices\r\nContent-Length: 4\r\n\r\npage"]).await;
        assert!(download(&url).await.unwrap_err().to_string().contains("HTTP 300"));
    }

    #[tokio::test]
    async fn a_download_that_resumes_in_the_wrong_place_starts_over() {
        let (url, _) = serve(&[
            "200 OK\r\nETag: \"1\"\r\nContent-Length: 4\r\n\r\nab",
            "206 Partial Content\r\nContent-Range: bytes 1-3/4\r\nContent-Length: 3\r\n\r\nbcd",
            WHOLE,
        ])
        .await;
        assert_eq!(download(&url).await.unwrap(), "abcd");
    }

    #[tokio::test]
    async fn an_upload_that_is_sent_to_a_login_page_has_failed() {
        let (url, _) = serve(&["303 See Other\r\nLocation: /login\r\n\r\n", WHOLE]).await;
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(b"abcd").unwrap();
        assert!(
            put(&direct(Direction::Put), &url, &file, false)
                .await
                .unwrap_err()
                .to_string()
                .contains("HTTP 303")
        );
    }
}
