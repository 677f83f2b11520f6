//! What some tests need, and the repository does not hold.

use std::path::PathBuf;

/// The path that a variable names. Without it the test is skipped, or under COLLSYNTH_NO_SKIPS fails.
pub fn path_from(variable: &str) -> Option<PathBuf> {
    let value = |name| std::env::var_os(name).filter(|value| !value.is_empty());
    let path = value(variable).map(PathBuf::from);
    if path.is_none() {
        assert!(
            value("COLLSYNTH_NO_SKIPS").is_none(),
            "{variable} is not set, and no test may skip"
        );
        eprintln!("skipped: {variable} is not set");
    }
    path
}
