//! Implements `space-server reset-secrets`.

use crate::failure::{Exit, Result};
use crate::terminal::note;
use clap::Args;
use space_server::{Config, Replace, reset_secrets};

#[derive(Args)]
pub struct ResetSecrets {
    /// Also replace the admin's token
    #[arg(long)]
    new_token: bool,
    /// Also replace the generated TLS key, which changes the pin of every access file
    #[arg(long)]
    new_tls_key: bool,
}

impl ResetSecrets {
    pub fn run(self, config: &Config) -> Result {
        reset_secrets(config, Replace { token: self.new_token, tls_key: self.new_tls_key })
            .map_err(|error| Exit::Usage.because(error))?;
        note(format_args!(
            "the database now uses the secret file {}; give every other server a copy, and start them",
            config.secret_file().display()
        ));
        if self.new_token {
            note("each server writes the new token into its access.toml when it starts");
        }
        if self.new_tls_key {
            note(
                "each server writes the new pin into its access.toml when it starts; put it into all other access files",
            );
        }
        Ok(())
    }
}
