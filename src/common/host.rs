//! The identity of this machine.

pub fn get_host_name() -> String {
    gethostname::gethostname().to_string_lossy().into_owned()
}
