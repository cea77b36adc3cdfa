//! Streams a running job's output to the server while a client follows it.

use super::{Backend, Control};
use space_client::{Client, Stream};
use std::convert::Infallible;
use std::io::{Read, Seek, SeekFrom};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::watch;

const PIECE: u64 = 1 << 20;
/// Limits the request rate, however many clients follow the job.
const PAUSE: Duration = Duration::from_millis(100);

pub async fn send_while_followed(
    client: &Client,
    (backend, run): (&Arc<dyn Backend>, u64),
    lease: &str,
    mut control: watch::Receiver<Control>,
) -> Infallible {
    let mut offsets = [(Stream::Stdout, 0), (Stream::Stderr, 0)];
    if control.wait_for(|control| control.follow).await.is_ok() {
        backend.spill(run);
        loop {
            tokio::time::sleep(PAUSE).await;
            for (stream, offset) in &mut offsets {
                *offset =
                    send(client, (backend.clone(), run), lease, *stream, *offset).await.unwrap_or(*offset);
            }
            if control.changed().await.is_err() {
                break;
            }
        }
    }
    std::future::pending().await
}

/// Sends the next piece and returns the server's new offset. A failure only causes a delay, since the result has all output.
async fn send(
    client: &Client,
    (backend, run): (Arc<dyn Backend>, u64),
    lease: &str,
    stream: Stream,
    offset: u64,
) -> Option<u64> {
    let read = move || {
        let (mut file, mut piece) = (backend.open_stream(run, stream).ok()?, Vec::new());
        file.seek(SeekFrom::Start(offset)).ok()?;
        file.take(PIECE).read_to_end(&mut piece).is_ok_and(|length| length > 0).then_some(piece)
    };
    let piece = tokio::task::spawn_blocking(read).await.ok()??;
    client.send_live_output(lease, stream, offset, piece.into()).await.ok()
}
