//! Generates TLS certificates with `openssl`.

use std::path::Path;
use std::process::Command;

use crate::process::run_command;

/// Writes three certificates to `directory`, each as a `.pem` and a `.key` file: `ca`, `server`
/// (for localhost) and `client` (common name `guest`). Also writes `server.p12` for Java.
pub fn write_certificates(directory: &Path) {
    let run_openssl = |arguments: &str| {
        let mut openssl = Command::new("openssl");
        run_command(openssl.args(arguments.split_whitespace()).current_dir(directory));
    };

    let signing_options = "-CA ca.pem -CAkey ca.key -addext basicConstraints=critical,CA:FALSE";
    for (file_stem, common_name, extra_options) in [
        ("ca", "test-authority", String::new()),
        ("server", "localhost", format!("{signing_options} -addext subjectAltName=DNS:localhost")),
        ("client", "guest", signing_options.into()),
    ] {
        run_openssl(&format!(
            "req -x509 -days 2 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 \
             -subj /CN={common_name} -keyout {file_stem}.key -out {file_stem}.pem {extra_options}"
        ));
    }
    run_openssl(
        "pkcs12 -export -in server.pem -inkey server.key -out server.p12 -passout pass:testbed",
    );
}
