//! Sends a running job's output, for as long as somebody keeps asking for it.

use crate::job::Control;
use crate::spawner::spill_path;
use crate::workshop::Workshop;
use space_client::Stream;
use std::convert::Infallible;
use std::time::Duration;
use tokio::io::{AsyncReadExt, AsyncSeekExt};
use tokio::sync::watch;

const PIECE: u64 = 1 << 20;
/// Bounds the requests that any number of followers can cause.
const PAUSE: Duration = Duration::from_millis(100);

pub async fn send_while_followed(
    workshop: &Workshop,
    run: u64,
    lease: &str,
    mut control: watch::Receiver<Control>,
) -> Infallible {
    let mut offsets = [(Stream::Stdout, 0), (Stream::Stderr, 0)];
    if control.wait_for(|control| control.follow).await.is_ok() {
        workshop.spawner.spill(run);
        loop {
            tokio::time::sleep(PAUSE).await;
            for (stream, offset) in &mut offsets {
                *offset = send(workshop, run, lease, *stream, *offset).await.unwrap_or(*offset);
            }
            if control.changed().await.is_err() {
                break;
            }
        }
    }
    std::future::pending().await
}

/// Returns how much the server has. A failure costs only a delay: the result brings the whole output.
async fn send(workshop: &Workshop, run: u64, lease: &str, stream: Stream, offset: u64) -> Option<u64> {
    let mut file = tokio::fs::File::open(spill_path(&workshop.root, run, stream.name())).await.ok()?;
    file.seek(std::io::SeekFrom::Start(offset)).await.ok()?;
    let mut piece = Vec::new();
    file.take(PIECE).read_to_end(&mut piece).await.ok().filter(|length| *length > 0)?;
    workshop.client.send_live_output(lease, stream, offset, piece.into()).await.ok()
}
