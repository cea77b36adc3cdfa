//! Streams a backup of all spaces while they keep running.

use super::{RequestContext, blocking};
use crate::maintenance::write_backup;
use axum::body::{Body, Bytes};
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use space_core::error::Result;
use std::io;
use std::time::Duration;
use tokio::runtime::Handle;
use tokio::sync::mpsc;

/// A backup is aborted if its reader stalls for this long, because no file can be removed while it runs.
const STALL: Duration = Duration::from_secs(60);

struct Sink(mpsc::Sender<Result<Bytes>>, Handle);

impl io::Write for Sink {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let sent = self.1.block_on(self.0.send_timeout(Ok(Bytes::copy_from_slice(bytes)), STALL));
        sent.map(|()| bytes.len()).map_err(|_| io::Error::other("its reader has gone"))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub async fn backup(context: RequestContext) -> Result<Response> {
    let (sender, mut pieces) = mpsc::channel(4);
    let sink = Sink(sender.clone(), Handle::current());
    tokio::spawn(async move {
        let written = blocking(move || {
            let registry = &context.app.registry;
            let (_steady, guard) = registry.lock_files(space_store::Purpose::Backup)?;
            write_backup(&registry.database, &registry.blob_store, &guard, sink)
                .inspect_err(|error| tracing::error!("{error}"))
        });
        if let Err(error) = written.await {
            sender.send(Err(error)).await.ok();
        }
    });
    // An error before the first chunk is returned with its HTTP status. A later one can only cut the reply short.
    let first = pieces.recv().await.transpose()?.map(Ok);
    let rest = futures_util::stream::poll_fn(move |context| pieces.poll_recv(context));
    Ok((
        [("content-type", "application/octet-stream")],
        Body::from_stream(futures_util::stream::iter(first).chain(rest)),
    )
        .into_response())
}
