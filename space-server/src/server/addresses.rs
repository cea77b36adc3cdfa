//! Works out the URLs, token and TLS keys with which clients and other servers reach this server.

use crate::config::Config;
use crate::installation::{Folder, Secrets, TLS_KEY, TOKEN};
use space_core::error::{Kind, Result, refuse};
use space_listener::{Tls, read_authorities};
use space_model::wire::AccessFile;
use std::net::SocketAddr;

fn host() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

fn own_url(address: SocketAddr, is_secure: bool) -> String {
    let scheme = if is_secure { "https" } else { "http" };
    match address.ip().is_unspecified() {
        true => format!("{scheme}://{}:{}", host(), address.port()),
        false => format!("{scheme}://{address}"),
    }
}

impl Config {
    /// The URL by which other servers reach this one.
    pub(super) fn advertised(&self, address: SocketAddr, is_secure: bool) -> Result<String> {
        let own = own_url(address, is_secure);
        let Some(given) = &self.advertise else { return Ok(own) };
        match reqwest::Url::parse(given) {
            Ok(url) if url.path() == "/" && own.starts_with(&format!("{}:", url.scheme())) => {
                Ok(url.origin().ascii_serialization())
            }
            _ => refuse!(Invalid, "--advertise takes a URL that leads straight to this server, like {own}"),
        }
    }

    /// Builds the access file for this address, and the server's TLS settings if it uses TLS. Servers that share a database all
    /// use the token and the generated key of the first one.
    pub(super) fn access_and_tls(
        &self,
        folder: &Folder,
        address: SocketAddr,
        shared: Option<&Secrets>,
    ) -> Result<(AccessFile, Option<Tls>)> {
        let get_or_insert = |name, own: String| {
            shared.map_or_else(|| Ok(own.clone()), |shared| shared.get_or_insert(name, &own))
        };
        let unusable = |error: String| Kind::Invalid.because(error);
        let is_exposed = !address.ip().to_canonical().is_loopback() && !self.behind_proxy;
        let is_secure =
            self.tls || self.tls_files.is_some() || self.client_certificates.is_some() || is_exposed;
        let mut access = AccessFile::default();
        access.url = match &self.url {
            Some(url) => url.trim_end_matches('/').into(),
            None if !is_secure && !address.ip().to_canonical().is_loopback() => {
                refuse!(
                    Invalid,
                    "--behind-proxy needs --url with the proxy's address, or access files would lead past it"
                )
            }
            None => own_url(address, is_secure),
        };
        let parse =
            |url| reqwest::Url::parse(url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let Some(urls) = access.url.split(',').map(parse).collect::<Option<Vec<_>>>() else {
            refuse!(Invalid, "--url {} is no URL; write it like https://host.example.org:7878", access.url)
        };
        if is_secure && !self.behind_proxy && urls.iter().any(|url| url.scheme() != "https") {
            refuse!(
                Invalid,
                "the server speaks TLS at {address}, so --url must start with https://; if a proxy stands in front, add --behind-proxy"
            );
        }
        (access.token, access.ca) = (
            get_or_insert(TOKEN, folder.token()?)?,
            self.ca.as_deref().map(read_authorities).transpose().map_err(unusable)?,
        );
        let files = match &self.tls_files {
            _ if !is_secure => return Ok((access, None)),
            Some(files) => files.clone(),
            None => {
                let named =
                    urls.iter().filter_map(|url| Some(url.host_str()?.trim_matches(['[', ']']).into()));
                let names = named.chain([host(), "localhost".into(), "127.0.0.1".into()]).collect();
                let get_or_insert = |own| get_or_insert(TLS_KEY, own).map_err(|error| error.detail);
                let (files, pin) = Tls::generate_with_key_choice(&folder.path(""), names, get_or_insert)
                    .map_err(unusable)?;
                // Behind a proxy, clients see the proxy's certificate, so ours is not pinned.
                access.pin = Some(pin).filter(|_| !self.behind_proxy);
                files
            }
        };
        let clients = self.client_certificates.as_ref();
        clients.iter().flat_map(|clients| clients.roles.values()).try_for_each(|roles| roles.check())?;
        Ok((access, Some(Tls::new(files, clients.map(|clients| &*clients.ca)).map_err(unusable)?)))
    }
}
