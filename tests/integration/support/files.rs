//! Paths, temporary directories and generated file contents.

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use super::capture_stdout;

/// 2026-03-01T00:00:00Z
pub const LOG_START_UNIX_SECONDS: i64 = 1_772_323_200;

pub fn get_repository_path(relative_path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(relative_path)
}

/// Returns the path of a tool that the Makefile installs.
pub fn get_tool_path(relative_path: &str) -> PathBuf {
    let directory = std::env::var("PREHEAT_TOOLS").expect("PREHEAT_TOOLS is not set: run this test through make");
    Path::new(&directory).join(relative_path)
}

/// The directory is world-readable, because some servers run as another user.
pub fn create_temp_directory() -> TempDir {
    tempfile::Builder::new().prefix("preheat-").permissions(PermissionsExt::from_mode(0o755)).tempdir().unwrap()
}

/// Formats a request in the combined format, `second` seconds after the start of March 2026.
pub fn format_log_line(second: i64, target: &str) -> String {
    let time = chrono::DateTime::from_timestamp(LOG_START_UNIX_SECONDS + second, 0).unwrap().format("%d/%b/%Y:%T");
    format!("192.0.2.1 - - [{time} +0000] \"GET {target} HTTP/1.1\" 200 5 \"-\" \"test\"\n")
}

pub fn compress_gzip(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes.as_ref()).unwrap();
    encoder.finish().unwrap()
}

/// Creates a private CA (`ca.pem`), a certificate for localhost that it signs (`server.pem` and `server.key`), and an
/// unrelated CA (`other.pem`).
pub fn create_certificates() -> TempDir {
    let directory = create_temp_directory();
    let script = "new='openssl req -x509 -newkey rsa:2048 -nodes -days 2'
        $new -subj /CN=test-ca -keyout ca.key -out ca.pem && $new -subj /CN=other-ca -keyout other.key -out other.pem &&
        $new -subj /CN=localhost -CA ca.pem -CAkey ca.key -addext subjectAltName=DNS:localhost,IP:127.0.0.1 \
             -addext basicConstraints=CA:FALSE -keyout server.key -out server.pem && chmod 644 server.key";
    capture_stdout(Command::new("sh").args(["-c", script]).current_dir(directory.path()));
    directory
}
