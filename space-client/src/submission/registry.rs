//! Asks a registry which digest a tag stands for, as the OCI distribution specification describes.

use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::header::{ACCEPT, AUTHORIZATION, WWW_AUTHENTICATE};
use reqwest::{Client, Response, StatusCode};
use serde_json::Value;
use sha2::{Digest, Sha256};
use space_model::id::is_hash;
use space_model::spec::ImageReference;
use std::error::Error;
use std::path::PathBuf;
use std::time::Duration;

/// The indexes come first, so that each taker gets the image for its own architecture.
const MANIFESTS: &str = "application/vnd.oci.image.index.v1+json, application/vnd.docker.distribution.manifest.list.v2+json, \
                         application/vnd.oci.image.manifest.v1+json, application/vnd.docker.distribution.manifest.v2+json";
const TIMEOUT: Duration = Duration::from_secs(30);

type Fallible<T> = Result<T, Box<dyn Error + Send + Sync>>;

/// The Basic authorization that `docker login` or `podman login` has saved for this registry.
fn saved_login(image: &ImageReference) -> Option<String> {
    let below = |variable: &str, path: &str| Some(PathBuf::from(std::env::var_os(variable)?).join(path));
    let files = [
        std::env::var_os("REGISTRY_AUTH_FILE").map(PathBuf::from),
        below("XDG_RUNTIME_DIR", "containers/auth.json"),
        below("DOCKER_CONFIG", "config.json").or(below("HOME", ".docker/config.json")),
    ];
    let names =
        image.registry.as_deref().map_or(vec!["docker.io", "https://index.docker.io/v1/"], |host| vec![host]);
    files.into_iter().flatten().find_map(|file| {
        let saved: Value = serde_json::from_slice(&std::fs::read(file).ok()?).ok()?;
        let login = names.iter().find_map(|name| saved["auths"][*name]["auth"].as_str())?;
        BASE64_STANDARD.decode(login).ok().map(|_| format!("Basic {login}"))
    })
}

/// Answers the challenge of a reply with the status 401.
async fn authorization(client: &Client, image: &ImageReference, refusal: &Response) -> Fallible<String> {
    let challenge = refusal.headers().get(WWW_AUTHENTICATE).ok_or("it wants a login")?.to_str()?;
    let parameter = |name: &str| Some(challenge.split_once(&format!("{name}=\""))?.1.split_once('"')?.0);
    let login = saved_login(image);
    let Some(realm) = parameter("realm").filter(|_| challenge.starts_with("Bearer")) else {
        return Ok(login.ok_or("it wants a login")?);
    };
    let scope = format!("repository:{}:pull", image.repository);
    let mut request =
        client.get(realm).query(&[("service", parameter("service").unwrap_or_default()), ("scope", &scope)]);
    if let Some(login) = login.filter(|_| realm.starts_with("https://") || image.is_on_loopback()) {
        request = request.header(AUTHORIZATION, login);
    }
    let granted: Value = serde_json::from_slice(&request.send().await?.error_for_status()?.bytes().await?)?;
    Ok(format!(
        "Bearer {}",
        granted["token"].as_str().or(granted["access_token"].as_str()).ok_or("it gives no token")?
    ))
}

async fn ask(image: &ImageReference, scheme: &str) -> Fallible<String> {
    let builder =
        Client::builder().timeout(TIMEOUT).user_agent(concat!("jobspace/", env!("CARGO_PKG_VERSION")));
    let client = if image.is_on_loopback() { builder.no_proxy() } else { builder }.build()?;
    let url = format!(
        "{scheme}://{}/v2/{}/manifests/{}",
        image.host(),
        image.repository,
        image.tag.as_deref().unwrap_or("latest")
    );
    // Docker Hub counts a GET as a pull, and limits those.
    let (mut head, mut get) =
        (client.head(&url).header(ACCEPT, MANIFESTS), client.get(&url).header(ACCEPT, MANIFESTS));
    let mut reply = client.head(&url).header(ACCEPT, MANIFESTS).send().await?;
    if reply.status() == StatusCode::UNAUTHORIZED {
        let granted = authorization(&client, image, &reply).await?;
        (head, get) = (head.header(AUTHORIZATION, &granted), get.header(AUTHORIZATION, &granted));
        reply = head.send().await?;
    }
    let reply = reply.error_for_status()?;
    let stated = reply
        .headers()
        .get("docker-content-digest")
        .and_then(|digest| digest.to_str().ok()?.strip_prefix("sha256:"));
    match stated.filter(|digest| is_hash(digest)) {
        Some(digest) => Ok(digest.into()),
        None => Ok(format!("{:x}", Sha256::digest(get.send().await?.error_for_status()?.bytes().await?))),
    }
}

/// The digest, or None if the registry has no such image, or why the registry does not tell.
pub async fn digest_of(image: &ImageReference) -> Result<Option<String>, String> {
    let mut answer = ask(image, "https").await;
    let has_no_tls =
        |error: &(dyn Error + 'static)| error.downcast_ref().is_some_and(reqwest::Error::is_connect);
    if image.is_on_loopback() && answer.as_ref().is_err_and(|error| has_no_tls(&**error)) {
        answer = ask(image, "http").await;
    }
    answer.map(Some).or_else(|error| match error.downcast_ref().and_then(reqwest::Error::status) {
        Some(StatusCode::NOT_FOUND) => Ok(None),
        Some(status) => Err(format!("{} answers {status}", image.host())),
        None => Err(format!("{} cannot be asked ({})", image.host(), space_model::text::root_cause(&*error))),
    })
}
