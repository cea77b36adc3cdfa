//! Loads the settings for connecting to a server: its URLs, the credentials and the trusted certificates.

use crate::{Error, Result};
use space_model::wire::{AccessFile, DEFAULT_SPACE};
use std::fmt;
use std::path::{Path, PathBuf};

/// The settings for a connection: the server's URLs, how to verify it, the caller's credentials, and the space to use.
#[derive(Clone)]
pub struct Access {
    pub(crate) file: AccessFile,
    origin: Option<Origin>,
    /// How many of the leading URLs are relays that [`Self::via`] added.
    relays: usize,
}

/// The file that the token came from.
#[derive(Clone)]
enum Origin {
    AccessFile(PathBuf),
    TokenFile(PathBuf),
}

impl fmt::Debug for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Access")
            .field("urls", &self.file.url)
            .field("space", &self.file.space)
            .finish_non_exhaustive()
    }
}

fn read(path: &Path) -> Result<String> {
    let bytes = std::fs::File::open(path)
        .and_then(space_model::text::read_settings)
        .map_err(|error| Error::NoServer(format!("cannot read {}: {error}", path.display())))?;
    Ok(space_model::text::decode(&bytes, None).map_err(|error| error.within(path.display()))?.into())
}

fn is_pem(text: &str) -> bool {
    text.contains("-----BEGIN ")
}

/// Returns `text` if it is PEM, and otherwise reads the file that it names.
pub(crate) fn pem(text: &str) -> Result<String> {
    if is_pem(text) {
        Ok(text.into())
    } else {
        read(text.as_ref()).map_err(|error| Error::Invalid(error.to_string()))
    }
}

fn absolute(path: &Path) -> PathBuf {
    std::path::absolute(path).unwrap_or_else(|_| path.into())
}

pub(crate) fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

impl Access {
    /// The variables that can hold a token or lead to one. No job is given them.
    pub const VARIABLES: &[&str] =
        &["SPACE_URL", "SPACE_TOKEN", "SPACE_ACCESS", "SPACE_PROFILE", "SPACE_CA", "SPACE_PIN"];

    /// Several URLs are separated by commas, and tried in turn.
    pub fn new(url: impl Into<String>, token: impl AsRef<str>) -> Self {
        let mut file = AccessFile::default();
        (file.url, file.token) = (url.into(), token.as_ref().trim().into());
        Self { file, origin: None, relays: 0 }
    }

    /// Reads an access file. If the server later rejects the token, the file is read again.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let wrong = |why: &str| {
            Error::Invalid(format!(
                "{} is not an access file with the keys url and token: {why}",
                path.display()
            ))
        };
        // The parser's own message would quote the line, and with it perhaps the token.
        let mut file: AccessFile = toml::from_str(&read(path)?).map_err(|error| wrong(error.message()))?;
        file.token = file.token.trim().into();
        if file.token.is_empty() && file.certificate.is_none() {
            return Err(wrong("it has neither a token nor a certificate"));
        }
        for text in [&mut file.ca, &mut file.certificate, &mut file.key]
            .into_iter()
            .flatten()
            .filter(|text| !is_pem(text))
        {
            *text = absolute(path).with_file_name("").join(&text).to_string_lossy().into();
        }
        Ok(Self { file, origin: Some(Origin::AccessFile(absolute(path))), relays: 0 })
    }

    /// Uses a URL, and a file that holds only a token. If the server later rejects the token, the file is read again.
    pub fn with_token_file(url: impl Into<String>, path: impl AsRef<Path>) -> Result<Self> {
        Ok(Self {
            origin: Some(Origin::TokenFile(absolute(path.as_ref()))),
            ..Self::new(url, read(path.as_ref())?)
        })
    }

    /// Applies `SPACE_CA` and `SPACE_PIN`, unless a CA or a pin is already set.
    pub fn with_trust_from_environment(mut self) -> Self {
        if self.file.ca.is_none() && self.file.pin.is_none() {
            (self.file.ca, self.file.pin) = (variable("SPACE_CA"), variable("SPACE_PIN"));
        }
        self
    }

    /// Picks a space other than `main`.
    pub fn space(mut self, name: impl Into<String>) -> Self {
        self.file.space = Some(name.into());
        self
    }

    /// Trusts the authorities in this PEM file beside the system's, in place of any pin.
    pub fn ca(mut self, path: impl AsRef<Path>) -> Self {
        (self.file.ca, self.file.pin) = (Some(absolute(path.as_ref()).to_string_lossy().into()), None);
        self
    }

    /// Trusts only a server with this key, written `sha256//…` as in an access file.
    pub fn pin(mut self, pin: impl Into<String>) -> Self {
        self.file.pin = Some(pin.into());
        self
    }

    /// Puts a relay before the other URLs. `relay` is the URL that the relaying taker logs.
    pub fn via(mut self, relay: &str) -> Self {
        self.file.url = format!("{relay},{}", self.file.url);
        self.relays += relay.split(',').count();
        self
    }

    /// Identifies the space by the first server's URL, so adding servers or relays does not change it. Takers name their stored
    /// data after this, so it must stay the same in every version.
    pub fn identity(&self) -> String {
        let server = self.file.url.split(',').nth(self.relays).unwrap_or_default();
        format!("{}/v1/spaces/{}", server.trim().trim_end_matches('/'), self.space_name())
    }

    /// The server's URL, or several separated by commas.
    pub fn url(&self) -> &str {
        &self.file.url
    }

    /// The space that it uses.
    pub fn space_name(&self) -> &str {
        self.file.space.as_deref().unwrap_or(DEFAULT_SPACE)
    }

    /// The settings for the same server with another token, for handing to another user.
    pub fn for_token(&self, token: &str) -> Result<Self> {
        let mut access = Self::new(&self.file.url, token);
        (access.file.pin, access.file.ca) = (self.file.pin.clone(), self.authorities()?);
        Ok(access)
    }

    /// The authorities that it trusts beside the system's, as PEM.
    pub fn authorities(&self) -> Result<Option<String>> {
        self.file.ca.as_deref().map(pem).transpose()
    }

    /// A copy that contains its certificates and key instead of their paths, so that it works on another machine.
    pub fn portable(&self) -> Result<Self> {
        let mut file = self.file.clone();
        for text in [&mut file.ca, &mut file.certificate, &mut file.key].into_iter().flatten() {
            *text = pem(text)?;
        }
        Ok(Self { file, origin: None, relays: self.relays })
    }

    /// The text of an access file, token included.
    pub fn to_toml(&self) -> Result<String> {
        toml::to_string(&self.file).map_err(|error| Error::Invalid(error.to_string()))
    }

    /// Whether this text holds the token.
    #[doc(hidden)]
    pub fn is_token_in(&self, text: &str) -> bool {
        !self.file.token.is_empty() && text.contains(&self.file.token)
    }

    /// The files that hold its token and its key.
    pub fn secret_files(&self) -> Vec<PathBuf> {
        let origin =
            self.origin.iter().map(|(Origin::AccessFile(path) | Origin::TokenFile(path))| path.clone());
        origin.chain(self.file.key.iter().filter(|key| !is_pem(key)).map(PathBuf::from)).collect()
    }

    /// Reads the token from its file again. Returns None if that fails, or if the file now names another server.
    pub(crate) fn current_token(&self) -> Option<String> {
        let access = match self
            .origin
            .as_ref()
            .filter(|_| self.secret_files().first().is_some_and(|path| path.is_file()))?
        {
            Origin::AccessFile(path) => Self::from_file(path),
            Origin::TokenFile(path) => Self::with_token_file(&self.file.url, path),
        };
        access
            .ok()
            .map(|access| access.file)
            .filter(|file| self.file.url.ends_with(&file.url) && !file.token.is_empty())
            .map(|file| file.token)
    }
}
