//! Settings that are read again when their files change.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, RwLock};

use anyhow::Context;
use itertools::Itertools;

pub struct Reloaded<T> {
    paths: Vec<PathBuf>,
    /// Gets the text of each path.
    parse: fn(&[String]) -> anyhow::Result<T>,
    value: RwLock<Arc<T>>,
    /// What the last look found, whether or not that could be used.
    seen: Mutex<Result<Vec<String>, String>>,
}

fn read(paths: &[PathBuf]) -> Result<Vec<String>, String> {
    let read = |path: &PathBuf| {
        std::fs::read_to_string(path)
            .map_err(|error| format!("cannot read {}: {error}", path.display()))
    };
    paths.iter().map(read).collect()
}

fn names(paths: &[PathBuf]) -> String {
    paths.iter().map(|path| path.display()).join(" with ")
}

impl<T> Reloaded<T> {
    pub fn new(
        paths: Vec<PathBuf>,
        parse: fn(&[String]) -> anyhow::Result<T>,
    ) -> anyhow::Result<Arc<Self>> {
        let texts = read(&paths).map_err(anyhow::Error::msg)?;
        let value = parse(&texts).with_context(|| format!("cannot use {}", names(&paths)))?;
        Ok(Arc::new(Self {
            paths,
            parse,
            value: RwLock::new(value.into()),
            seen: Ok(texts).into(),
        }))
    }

    pub(crate) fn now(&self) -> Arc<T> {
        self.value.read().expect("nothing panics under this lock").clone()
    }

    /// Files that cannot be used leave the value as it is.
    pub(crate) fn look_again(&self) {
        // A pipe can be read only once.
        if self.paths.iter().any(|path| path.exists() && !path.is_file()) {
            return;
        }
        let found = read(&self.paths);
        let mut seen = self.seen.lock().expect("nothing panics under this lock");
        if *seen == found {
            return;
        }
        seen.clone_from(&found);
        let files = names(&self.paths);
        match found.map_err(anyhow::Error::msg).and_then(|texts| (self.parse)(&texts)) {
            Ok(value) => {
                *self.value.write().expect("nothing panics under this lock") = value.into();
                tracing::info!("read {files} again");
            }
            Err(error) => {
                tracing::error!("cannot use {files}, so the last that worked stay: {error:#}")
            }
        }
    }
}
