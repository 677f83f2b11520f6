//! What holds for the whole process: its settings, and its warnings.

use std::ffi::OsString;
use std::io::Write;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use collsynth_runtime::Settings;

pub static SETTINGS: LazyLock<Result<Settings, String>> = LazyLock::new(|| {
    let Some(text) = variable(Settings::VARIABLE) else { return Ok(Settings::default()) };
    let settings = serde_json::from_slice(text.as_encoded_bytes());
    settings.map_err(|error| format!("{} cannot be read: {error}", Settings::VARIABLE))
});

/// Tells processes apart, also those of containers whose ids are the same.
pub fn identity() -> (u64, u32) {
    static RANDOM: LazyLock<u64> = LazyLock::new(|| fastrand::u64(..));
    (*RANDOM, std::process::id())
}

pub fn host() -> String {
    nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned()
}

/// Processes that differ in this are on different nodes, also where they share `/dev/shm`.
pub fn host_id() -> OsString {
    variable("COLLSYNTH_HOSTID").or_else(|| variable("NCCL_HOSTID")).unwrap_or_default()
}

/// `None` also where it is empty.
pub fn variable(name: &str) -> Option<OsString> {
    std::env::var_os(name).filter(|value| !value.is_empty())
}

pub fn number(name: &str) -> Option<usize> {
    variable(name)?.to_str()?.trim().parse().ok()
}

pub fn is_on(name: &str) -> bool {
    let is_off = |value: &OsString| {
        ["0", "false", "no", "off"].iter().any(|off| value.eq_ignore_ascii_case(off))
    };
    variable(name).is_some_and(|value| !is_off(&value))
}

/// A panic in one call must not make every later one panic too.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub static WARNINGS: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// All ranks that meet a cause call this, and one of them `speaks`. A process that has met the
/// cause before keeps quiet.
pub fn warn(cause: &str, speaks: bool) {
    let mut warnings = lock(&WARNINGS);
    if warnings.iter().any(|earlier| earlier == cause) {
        return;
    }
    warnings.push(cause.into());
    if speaks {
        say(&format!(
            "collsynth: warning: using NCCL, because {}\n",
            cause.replace(char::is_control, " ")
        ));
    }
}

/// One write, so that ranks do not mix their lines. A closed stderr is not our trouble.
pub fn say(text: &str) {
    let _ = std::io::stderr().write_all(text.as_bytes());
}
