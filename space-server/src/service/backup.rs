//! Streams a backup of all spaces while they keep running.

use super::admission::Authorized;
use super::permission::can;
use crate::blocking::blocking;
use crate::maintenance::write_backup;
use bytes::Bytes;
use futures_util::{Stream, StreamExt};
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

impl Authorized<can::ManageServer> {
    pub async fn backup(&self) -> Result<impl Stream<Item = Result<Bytes>> + use<>> {
        let (sender, mut pieces) = mpsc::channel(4);
        let (sink, registry) = (Sink(sender.clone(), Handle::current()), self.service.registry.clone());
        tokio::spawn(async move {
            let written = blocking(move || {
                let (_steady, guard) = registry.lock_files(space_store::Purpose::Backup)?;
                write_backup(&registry.database, &registry.blob_store, &guard, sink)
                    .inspect_err(|error| tracing::error!("{error}"))
            });
            if let Err(error) = written.await {
                sender.send(Err(error)).await.ok();
            }
        });
        // An error before the first chunk fails the call. A later one can only cut the stream short.
        let first = pieces.recv().await.transpose()?.map(Ok);
        let rest = futures_util::stream::poll_fn(move |context| pieces.poll_recv(context));
        Ok(futures_util::stream::iter(first).chain(rest))
    }
}
