//! An HTTP proxy on loopback that reaches only the hosts that the site allows. The programs that build environments and pull
//! images find their hosts in indexes and redirections, so those cannot be checked beforehand.

use super::hosts::{Hosts, proxies};
use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::Url;
use reqwest::dns::Resolve;
use std::error::Error;
use std::io;
use std::sync::{Arc, OnceLock};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

const HEAD_BYTES: usize = 64 << 10;
const CONNECTIONS: usize = 256;

type Fallible<T> = Result<T, Box<dyn Error + Send + Sync>>;

/// It serves until it is dropped.
pub struct Proxy {
    pub url: String,
    /// Why it has first refused a request.
    pub refusal: Arc<OnceLock<String>>,
    _serving: AbortOnDropHandle<()>,
}

struct Request {
    method: String,
    url: Url,
    /// The lines to pass on.
    headers: Vec<u8>,
    /// What has come after the head.
    rest: Vec<u8>,
}

async fn read_request(client: &mut TcpStream) -> Fallible<Request> {
    let mut bytes = Vec::new();
    while bytes.len() < HEAD_BYTES && client.read_buf(&mut bytes).await? > 0 {
        let mut headers = [httparse::EMPTY_HEADER; 128];
        let mut request = httparse::Request::new(&mut headers);
        let httparse::Status::Complete(length) = request.parse(&bytes)? else { continue };
        let (method, target) = request.method.zip(request.path).ok_or("no request")?;
        let url = if method == "CONNECT" { format!("https://{target}").parse() } else { target.parse() }?;
        let is_hop = |name: &str| {
            ["connection", "proxy-connection", "proxy-authorization"].contains(&&*name.to_lowercase())
        };
        let kept = request.headers.iter().filter(|header| !is_hop(header.name));
        let headers =
            kept.flat_map(|header| [header.name.as_bytes(), b": ", header.value, b"\r\n"].concat()).collect();
        return Ok(Request { method: method.into(), url, headers, rest: bytes[length..].into() });
    }
    Err("no request".into())
}

/// Connects to the request's host or to the site's own proxy, and sends the request on. Returns whether that answers it.
async fn forward(
    hosts: &Hosts,
    Request { method, url, headers, rest }: Request,
) -> Fallible<(TcpStream, bool)> {
    hosts.allow(&url)?;
    let (host, port) = (url.host_str().ok_or("no host")?, url.port_or_known_default().ok_or("no port")?);
    let (is_tunnel, mut login) = (method == "CONNECT", String::new());
    let upstream = proxies()
        .filter(|_| !is_exempt(host))
        .find_map(|proxy| Url::parse(&proxy).ok().filter(|url| url.scheme() == "http"));
    let (mut server, target) = match &upstream {
        Some(proxy) => {
            let (checker, checked) = (hosts.clone(), url.clone());
            tokio::task::spawn_blocking(move || checker.allow_resolved(&checked)).await??;
            if let Some(password) = proxy.password() {
                let pair: Vec<u8> =
                    percent_encoding::percent_decode_str(&format!("{}:{password}", proxy.username()))
                        .collect();
                login = format!("Proxy-Authorization: Basic {}\r\n", BASE64_STANDARD.encode(pair));
            }
            let address = format!(
                "{}:{}",
                proxy.host_str().unwrap_or_default(),
                proxy.port_or_known_default().unwrap_or(80)
            );
            (
                TcpStream::connect(address).await?,
                if is_tunnel { format!("{host}:{port}") } else { url.to_string() },
            )
        }
        None => {
            let found = hosts.resolve(host.trim_matches(['[', ']']).parse()?).await?;
            let addresses: Vec<_> =
                found.map(|address| std::net::SocketAddr::new(address.ip(), port)).collect();
            let query = url.query().map(|query| format!("?{query}")).unwrap_or_default();
            (TcpStream::connect(&addresses[..]).await?, format!("{}{query}", url.path()))
        }
    };
    let is_answered = upstream.is_some() || !is_tunnel;
    if is_answered {
        // One request for each connection, since the next may be for another host.
        let closing = if is_tunnel { "" } else { "Connection: close\r\n" };
        let start = format!("{method} {target} HTTP/1.1\r\n{login}{closing}");
        server.write_all(&[start.as_bytes(), &headers, b"\r\n"].concat()).await?;
    }
    server.write_all(&rest).await?;
    Ok((server, is_answered))
}

/// Whether the site reaches this host without its proxy.
fn is_exempt(host: &str) -> bool {
    let list = std::env::var("no_proxy").or_else(|_| std::env::var("NO_PROXY")).unwrap_or_default();
    let mut names = list.split(',').map(|name| name.trim().trim_start_matches('.'));
    names.any(|name| name == "*" || host == name || host.ends_with(&format!(".{name}")))
}

async fn serve(mut client: TcpStream, hosts: Hosts, refusal: Arc<OnceLock<String>>) -> Fallible<()> {
    let request = read_request(&mut client).await?;
    match forward(&hosts, request).await {
        Ok((mut server, is_answered)) => {
            if !is_answered {
                client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
            }
            tokio::io::copy_bidirectional(&mut client, &mut server).await?;
        }
        Err(error) => {
            let is_refused = error.is::<super::hosts::Forbidden>();
            is_refused.then(|| refusal.get_or_init(|| error.to_string()));
            let status = if is_refused { "403 Forbidden" } else { "502 Bad Gateway" };
            client
                .write_all(format!("HTTP/1.1 {status}\r\nConnection: close\r\n\r\n{error}\n").as_bytes())
                .await?;
        }
    }
    Ok(())
}

impl Proxy {
    pub async fn start(hosts: Hosts) -> io::Result<Self> {
        let (listener, refusal) =
            (TcpListener::bind("127.0.0.1:0").await?, Arc::<OnceLock<String>>::default());
        let (url, noted) = (format!("http://{}", listener.local_addr()?), refusal.clone());
        let serving = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            loop {
                tokio::select! {
                    Ok((client, _)) = listener.accept(), if connections.len() < CONNECTIONS => {
                        connections.spawn(serve(client, hosts.clone(), noted.clone()));
                    }
                    Some(_) = connections.join_next() => {}
                    else => return,
                }
            }
        });
        Ok(Self { url, refusal, _serving: AbortOnDropHandle::new(serving) })
    }
}
