//! Restricts the hosts that a job can make the taker contact.

use crate::Site;
use crate::error::JobError;
use reqwest::Url;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

/// The IPv6 address of the EC2 metadata service, which serves credentials and is outside the link-local range.
const EC2_METADATA: Ipv6Addr = Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254);
/// The variables that name proxies. Each has a form in upper case too.
pub const PROXIES: [&str; 3] = ["http_proxy", "https_proxy", "all_proxy"];

#[derive(Debug, thiserror::Error)]
#[error("this site does not allow staging with the host \"{0}\"{1}")]
pub struct Forbidden(String, &'static str);

#[derive(Clone)]
pub struct Hosts {
    /// The allowed hosts. None allows all.
    listed: Option<Arc<[String]>>,
    /// Set if the site runs other people's jobs. A service on loopback may trust anyone who can connect to it.
    forbids_loopback: bool,
}

impl Hosts {
    pub fn new(site: &Site) -> Self {
        Self { listed: site.staging.hosts.clone().map(Arc::from), forbids_loopback: site.serves_many() }
    }

    /// Refuses link-local and forbidden loopback addresses, unless the site lists the host by its exact name.
    fn allow_address(&self, host: &str, address: IpAddr) -> Result<(), Forbidden> {
        let is_link_local = match address.to_canonical() {
            IpAddr::V4(address) => address.is_link_local(),
            IpAddr::V6(address) => address.is_unicast_link_local() || address == EC2_METADATA,
        };
        let is_here = address.to_canonical().is_loopback() || address.to_canonical().is_unspecified();
        match self
            .listed
            .iter()
            .flat_map(|listed| listed.iter())
            .any(|listed| listed.eq_ignore_ascii_case(host))
        {
            false if is_link_local => Err(Forbidden(host.into(), ", which is link-local")),
            false if is_here && self.forbids_loopback => {
                Err(Forbidden(host.into(), ", which is the taker's own machine"))
            }
            _ => Ok(()),
        }
    }

    /// Checks the host as it is written in the URL. The addresses of a host name are checked when it is resolved.
    pub fn allow(&self, url: &Url) -> Result<(), Forbidden> {
        let host = url.host_str().unwrap_or_default();
        let admits = |allowed: &String| {
            allowed.eq_ignore_ascii_case(host)
                || allowed
                    .strip_prefix('*')
                    .is_some_and(|ending| ending.starts_with('.') && host.ends_with(ending))
        };
        if self.listed.as_ref().is_some_and(|listed| !listed.iter().any(admits)) {
            return Err(Forbidden(host.into(), ""));
        }
        host.trim_matches(['[', ']']).parse().map_or(Ok(()), |address| self.allow_address(host, address))
    }

    /// Resolves the host and checks its addresses. This is for a proxy or a site's command, which resolve it themselves. This
    /// blocks.
    pub fn allow_resolved(&self, url: &Url) -> Result<(), Forbidden> {
        let host = url.host_str().unwrap_or_default();
        let addresses = std::net::ToSocketAddrs::to_socket_addrs(&(host, 0));
        addresses.into_iter().flatten().try_for_each(|address| self.allow_address(host, address.ip()))
    }
}

pub fn proxies() -> impl Iterator<Item = String> {
    let variables = PROXIES.into_iter().flat_map(|name| [name.into(), name.to_uppercase()]);
    variables.filter_map(|name| std::env::var(name).ok())
}

/// Whether this host is the site's own proxy, which is allowed at any address.
fn is_proxy(host: &str) -> bool {
    proxies().any(|proxy| {
        [proxy.clone(), format!("http://{proxy}")]
            .iter()
            .any(|url| Url::parse(url).is_ok_and(|url| url.host_str() == Some(host)))
    })
}

/// Checks the very addresses that the client connects to, which prevents DNS rebinding.
impl Resolve for Hosts {
    fn resolve(&self, name: Name) -> Resolving {
        let hosts = self.clone();
        Box::pin(async move {
            let host = name.as_str();
            let addresses: Vec<SocketAddr> = tokio::net::lookup_host((host, 0)).await?.collect();
            addresses
                .iter()
                .filter(|_| !is_proxy(host))
                .try_for_each(|address| hosts.allow_address(host, address.ip()))?;
            Ok(Box::new(addresses.into_iter()) as Addrs)
        })
    }
}

impl From<Forbidden> for JobError {
    fn from(forbidden: Forbidden) -> Self {
        Self::NotAllowed(forbidden.to_string())
    }
}
#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn link_local_addresses_are_refused_however_they_are_spelt() {
        let allows = |site: &str, host: &str| {
            Hosts::new(&toml::from_str(site).unwrap())
                .allow(&format!("http://{host}/").parse().unwrap())
                .is_ok()
        };
        for host in ["169.254.7.7", "2851997447", "0xa9.0xfe.7.7", "[::ffff:169.254.7.7]", "[fe80::7]"] {
            assert!(!allows("", host), "{host}");
        }
        assert!(allows("staging.hosts = ['169.254.7.7']", "169.254.7.7"));
        for host in ["127.1", "[::1]", "0.0.0.0"] {
            assert!(allows("", host) && !allows("shared_account = true", host), "{host}");
        }
    }
}
