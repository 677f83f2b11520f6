//! Embeds the shared library of a dependency. Cargo's own way, artifact dependencies, is unstable.
//!
//! Internal to collsynth: this interface may change in any release.

use proc_macro::TokenStream;

/// The bytes of the named dependency's shared library. Its `crate-type` must have both `cdylib` and
/// `rlib`: cargo tells the compiler where the rlib is, and the shared library lies beside that.
///
/// `cargo check` builds neither, and gets no bytes.
#[proc_macro]
pub fn include_shared_library(dependency: TokenStream) -> TokenStream {
    // A macro runs inside the compiler, so these are its arguments: `--extern NAME=PATH.rlib`.
    let prefix = format!("{dependency}=");
    let stem = std::env::args_os().find_map(|argument| {
        Some(argument.to_str()?.strip_prefix(&prefix)?.strip_suffix(".rlib")?.to_owned())
    });
    let code = match stem {
        Some(stem) => format!("include_bytes!({:?})", stem + ".so"),
        None => "&[]".into(),
    };
    code.parse().expect("both are expressions")
}
