//! Accepts connections for the server and for a taker's relay, and closes those that stall.
//!
//! It speaks HTTP/1.1 and HTTP/2. A relay sends all of its takers' requests over HTTP/2. Errors are strings
//! that name the cause. This crate is not part of the public interface.

mod accepted;
mod stall;
mod tls;

pub use tls::{Tls, read_authorities};

use accepted::Accepted;
use axum::Router;
use http_body_util::BodyExt;
use hyper::server::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::graceful::{GracefulShutdown, Watcher};
use stall::StallTimeout;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tower::ServiceExt;

/// The size limit for a request line and its headers.
const HEAD_BYTES: usize = 64 << 10;

/// The limit on concurrent streams of one HTTP/2 connection, and the flow-control window of each.
const STREAMS: u32 = 20_000;
const STREAM_WINDOW: u32 = 1 << 20;

type Request = hyper::Request<hyper::body::Incoming>;

/// The client that sent a request.
#[derive(Clone)]
pub struct Peer {
    pub address: IpAddr,
    /// The client's verified TLS certificate.
    pub certificate: Option<Arc<[u8]>>,
}

pub fn bind(address: SocketAddr) -> std::io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    // The backlog is large because all takers reconnect at once after a restart.
    socket.listen(8192)
}

pub struct Listener {
    pub tls: Option<Tls>,
    pub router: Router,
    /// The timeout for a handshake, for reading a request's headers, and for a reply that the client does not read.
    pub stall: Duration,
}

impl Listener {
    /// Accepts connections until `stop` completes, and returns once the requests in progress have ended.
    pub async fn serve(self, socket: TcpListener, stop: impl Future<Output = ()>) {
        let (listener, connections) = (Arc::new(self), GracefulShutdown::new());
        let (has_stopped, stopped) = tokio::sync::watch::channel(());
        let accepting = async {
            let mut is_failing = false;
            loop {
                match socket.accept().await {
                    Ok((stream, address)) => {
                        is_failing = false;
                        tokio::spawn(listener.clone().connection(
                            stream,
                            address.ip(),
                            (connections.watcher(), stopped.clone()),
                        ));
                    }
                    Err(error) if error.kind() == std::io::ErrorKind::ConnectionAborted => {}
                    Err(error) => {
                        if !std::mem::replace(&mut is_failing, true) {
                            tracing::warn!("connections must wait, since none can be accepted: {error}");
                        }
                        tokio::time::sleep(Duration::from_millis(100)).await;
                    }
                }
            }
        };
        tokio::select! {
            () = accepting => {}
            () = stop => {}
        }
        drop((socket, has_stopped));
        connections.shutdown().await;
    }

    async fn accept(&self, stream: TcpStream) -> std::io::Result<Accepted> {
        if let Some(tls) = &self.tls {
            return tls.accept(stream).await;
        }
        // These bytes may arrive one by one, and a peek cannot wait for more. So they are read, and then put back in front.
        let ((mut reader, writer), mut start) = (stream.into_split(), [0; 3]);
        reader.read_exact(&mut start).await?;
        let io = tokio::io::join(std::io::Cursor::new(start).chain(reader), writer);
        Ok(Accepted { io: Box::new(io), certificate: None, is_http2: start == *b"PRI" })
    }

    async fn connection(
        self: Arc<Self>,
        stream: TcpStream,
        address: IpAddr,
        (watcher, mut stopped): (Watcher, tokio::sync::watch::Receiver<()>),
    ) {
        stream.set_nodelay(true).ok();
        let accepted = tokio::select! {
            accepted = Box::pin(tokio::time::timeout(self.stall, self.accept(stream))) => accepted,
            // Clients keep spare connections on which they have sent nothing. Those must not delay the shutdown.
            _ = stopped.changed() => return,
        };
        let Accepted { io, certificate, is_http2 } = match accepted {
            Ok(Ok(accepted)) => accepted,
            Ok(Err(error)) => return tracing::debug!(%address, "no connection was made: {error}"),
            Err(_) => return,
        };
        let (peer, router) = (Peer { address: address.to_canonical(), certificate }, self.router.clone());
        let handle = move |mut request: Request| {
            request.extensions_mut().insert(peer.clone());
            router.clone().oneshot(request)
        };
        let io = TokioIo::new(StallTimeout::new(io, self.stall));
        if is_http2 {
            return Box::pin(self.serve_http2(io, handle, watcher)).await;
        }
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(self.stall)
            .max_header_size(HEAD_BYTES)
            .serve_connection(io, hyper::service::service_fn(handle));
        watcher.watch(connection).await.ok();
    }

    async fn serve_http2<F>(&self, io: TokioIo<StallTimeout>, handle: impl Fn(Request) -> F, watcher: Watcher)
    where
        F: Future<Output = Result<axum::response::Response, std::convert::Infallible>> + Send + 'static,
    {
        // Each request holds a clone of this until its reply has been sent, so the reference count shows if any is active.
        let was_used = Arc::new(AtomicBool::new(false));
        let service = hyper::service::service_fn(|request| {
            let (handling, held) = (handle(request), was_used.clone());
            held.store(true, Ordering::Relaxed);
            async move {
                let keep = move |frame| {
                    held.store(true, Ordering::Relaxed);
                    frame
                };
                handling.await.map(|response| response.map(|body| body.map_frame(keep)))
            }
        });
        let connection = http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .keep_alive_interval(self.stall)
            .keep_alive_timeout(self.stall)
            .max_header_list_size(HEAD_BYTES as u32)
            .max_concurrent_streams(STREAMS)
            .initial_stream_window_size(STREAM_WINDOW)
            // An unread body must not use up the connection's window and block the heartbeats behind it.
            .initial_connection_window_size(i32::MAX as u32)
            .serve_connection(io, service);
        let disuse = async {
            tokio::time::sleep(self.stall).await;
            while was_used.swap(false, Ordering::Relaxed) || Arc::strong_count(&was_used) > 1 {
                tokio::time::sleep(self.stall).await;
            }
        };
        tokio::select! {
            _ = watcher.watch(connection) => {}
            () = disuse => {}
        }
    }
}
