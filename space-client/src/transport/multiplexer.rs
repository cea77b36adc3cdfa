//! Chooses between HTTP/2 and HTTP/1 for the requests that a relay forwards.

use super::call::POLL;
use reqwest::Url;
use tokio::sync::OnceCell;

/// Carries all requests to a server over one HTTP/2 connection.
pub(crate) struct Multiplexer {
    pub http: reqwest::Client,
    /// For each URL, whether it speaks HTTP/2. A proxy in front may not.
    pub works: Vec<OnceCell<bool>>,
}

impl Multiplexer {
    /// Picks the HTTP/2 client if the URL supports it, and otherwise `plain`. The result of the probe is cached.
    pub async fn choose<'a>(
        &'a self,
        plain: &'a reqwest::Client,
        (number, url): (usize, &Url),
    ) -> &'a reqwest::Client {
        let health = format!("{}/healthz", url.as_str().trim_end_matches('/'));
        let probe = async |http: &reqwest::Client| http.get(&health).timeout(POLL).send().await.map(drop);
        let find_out = async || match probe(&self.http).await {
            Ok(()) => Ok(true),
            // If HTTP/1 works, try HTTP/2 once more, since the server may have come up between the two probes.
            Err(_) => Ok::<_, reqwest::Error>(probe(plain).await.map(|()| probe(&self.http))?.await.is_ok()),
        };
        if self.works[number].get_or_try_init(find_out).await.is_ok_and(|works| !works) {
            plain
        } else {
            &self.http
        }
    }
}
