//! Checks `--database` before sqlx parses it, because sqlx silently ignores unknown options.

use anyhow::{Result, bail, ensure};
use url::Url;

/// The query parameters that sqlx accepts in one database's URLs.
pub struct UrlOptions {
    names: &'static [&'static str],
    /// Other spellings that sqlx accepts.
    aliases: &'static [&'static str],
    /// Option names of other clients (in lower case, without `-` and `_`), and the equivalent to
    /// suggest for them.
    replacements: &'static [(&'static [&'static str], &'static str)],
}

const CREDENTIAL_OPTION_NAMES: &[&str] = &["user", "username", "uid", "password", "pwd", "pass"];
const TLS_OPTION_NAMES: &[&str] = &["ssl", "usessl", "requiressl", "tls", "sslmode", "sslaccept"];

pub const POSTGRES_OPTIONS: UrlOptions = UrlOptions {
    names: &[
        "sslmode",
        "sslrootcert",
        "sslcert",
        "sslkey",
        "host",
        "hostaddr",
        "port",
        "dbname",
        "user",
        "password",
        "application_name",
        "options",
        "options[NAME]",
        "statement-cache-capacity",
    ],
    aliases: &["ssl-mode", "ssl-root-cert", "ssl-ca", "ssl-cert", "ssl-key"],
    replacements: &[
        (&["currentschema", "schema", "searchpath"], "options=-csearch_path=SCHEMA"),
        (TLS_OPTION_NAMES, "sslmode=verify-full, sslmode=require or sslmode=disable"),
        (&["sslca", "cacertfile"], "sslrootcert=FILE"),
        (&["database", "db"], "dbname=NAME"),
        (&["statementtimeout"], "options=-cstatement_timeout=MILLISECONDS"),
        (&["timezone"], "options=-cTimeZone=ZONE"),
        (&["username", "uid", "pwd", "pass"], "USER:PASSWORD@ before the host"),
    ],
};

pub const MYSQL_OPTIONS: UrlOptions = UrlOptions {
    names: &[
        "ssl-mode",
        "ssl-ca",
        "ssl-cert",
        "ssl-key",
        "tls-sni-servername",
        "charset",
        "collation",
        "socket",
        "timezone",
        "statement-cache-capacity",
    ],
    aliases: &["sslmode", "sslca", "sslcert", "sslkey", "time-zone"],
    replacements: &[
        (TLS_OPTION_NAMES, "ssl-mode=verify_identity, ssl-mode=required or ssl-mode=disabled"),
        (&["sslrootcert", "serversslcert", "cacertfile"], "ssl-ca=FILE"),
        (&["characterencoding", "encoding"], "charset=NAME"),
        (&["servertimezone", "connectiontimezone"], "timezone=ZONE"),
        (&["unixsocket", "socketpath"], "socket=PATH"),
        (&["database", "dbname", "db", "schema", "currentschema"], "/DATABASE after the host"),
        (CREDENTIAL_OPTION_NAMES, "USER:PASSWORD@ before the host"),
    ],
};

impl UrlOptions {
    /// Fails if `text` is malformed or has an unknown option. The error never includes a part of
    /// `text` that could belong to a password.
    pub fn check_url(&self, text: &str) -> Result<()> {
        lina::config::check_credentials(text).map_err(anyhow::Error::msg)?;
        ensure!(!text.contains('#'), "'#' must be percent-encoded as %23");
        let url = Url::parse(text)?;
        ensure!(
            !url.host_str().is_some_and(|host| host.contains(',')),
            "expected one host, found a list"
        );

        let mut is_after_password = false;
        for (name, _) in url.query_pairs() {
            if !self.is_known_option(&name) {
                ensure!(
                    !is_after_password,
                    "an unknown option follows password; '&' in a password must be percent-encoded as %26"
                );
                bail!("unknown option {name:?}; {}", self.suggest_option(&name));
            }
            is_after_password |= name == "password";
        }
        Ok(())
    }

    fn is_known_option(&self, name: &str) -> bool {
        let is_server_setting = name.starts_with("options[") && name.ends_with(']');
        let name = if is_server_setting { "options[NAME]" } else { name };
        self.names.contains(&name) || self.aliases.contains(&name)
    }

    fn suggest_option(&self, name: &str) -> String {
        let normalize_name = |name: &str| name.to_lowercase().replace(['-', '_'], "");
        let name = normalize_name(name);
        let replacement = self.replacements.iter().find(|(names, _)| names.contains(&&*name));
        let correct_spelling = self.names.iter().find(|known| normalize_name(known) == name);
        match replacement.map(|(_, replacement)| replacement).or(correct_spelling) {
            Some(option) => format!("use {option}"),
            None => format!("the options are {}", self.names.join(", ")),
        }
    }
}
