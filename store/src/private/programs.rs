//! The installed versions of Postgres's programs.

use std::path::PathBuf;
use std::process::Command;

/// Folders of programs, written as in PATH, that take the place of the usual ones.
pub const VARIABLE: &str = "COLLSYNTH_POSTGRES";
const DEBIAN_VERSIONS: &str = "/usr/lib/postgresql";

#[derive(Clone)]
pub struct Programs {
    pub folder: PathBuf,
    /// Only the major one, which names the format of the data.
    pub version: u32,
}

/// The programs to run, and then all others. Those to run are the newest of the variable's or of
/// Debian's. Without either they are the first on the PATH, which may differ from shell to shell.
pub fn installed() -> Vec<Programs> {
    let list = |name| std::env::var_os(name).filter(|list| !list.is_empty());
    let folders = |list: std::ffi::OsString| std::env::split_paths(&list).collect::<Vec<_>>();
    let debian = std::fs::read_dir(DEBIAN_VERSIONS).into_iter().flatten().flatten();
    let (chosen, others) = match list(VARIABLE) {
        Some(named) => (folders(named), Vec::new()),
        None => (
            debian.map(|version| version.path().join("bin")).collect(),
            list("PATH").map(folders).unwrap_or_default(),
        ),
    };
    let mut all: Vec<_> = chosen.into_iter().filter_map(in_folder).collect();
    all.sort_by_key(|programs| std::cmp::Reverse(programs.version));
    all.extend(others.into_iter().filter_map(in_folder));
    all
}

fn in_folder(folder: PathBuf) -> Option<Programs> {
    let folder = std::path::absolute(folder).ok()?;
    // Such as "postgres (PostgreSQL) 15.8 (Debian 15.8-0+deb12u1)".
    let said = Command::new(folder.join("postgres")).arg("--version").output().ok()?.stdout;
    let said = String::from_utf8_lossy(&said);
    let version = said.split(|c: char| !c.is_ascii_digit()).find(|digits| !digits.is_empty())?;
    Some(Programs { version: version.parse().ok()?, folder })
}
