//! Files that spare a later run some work. Each is named by a digest of all that it depends on.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use sha2::{Digest, Sha256};

/// `COLLSYNTH_CACHE_DIR`, or else the user's cache folder. It may not exist yet.
pub fn cache_folder() -> Option<PathBuf> {
    let named = |variable| std::env::var_os(variable).filter(|path| !path.is_empty());
    named("COLLSYNTH_CACHE_DIR").map(PathBuf::from).or_else(|| {
        let all = named("XDG_CACHE_HOME").map(PathBuf::from);
        Some(all.or_else(|| Some(std::env::home_dir()?.join(".cache")))?.join("collsynth"))
    })
}

/// A short name for all of these, in this order.
pub fn digest(parts: &[&[u8]]) -> String {
    let mut hash = Sha256::new();
    for part in parts {
        hash.update((part.len() as u64).to_le_bytes());
        hash.update(part);
    }
    hex::encode(&hash.finalize()[..16])
}

/// Names this release and its kernel.
pub fn build_digest() -> String {
    let sources = crate::cuda::SOURCES.map(|(_, source)| source.as_bytes());
    format!("{} {}", env!("CARGO_PKG_VERSION"), digest(&sources))
}

/// The place of one cached file. A cache that cannot be read or written is an empty one.
pub struct Cached(Option<PathBuf>);

impl Cached {
    pub fn new(kind: &str, key: &[&[u8]]) -> Self {
        Self(cache_folder().map(|folder| folder.join(kind).join(digest(key))))
    }

    /// `None` also for a file that was damaged.
    pub fn read(&self) -> Option<Vec<u8>> {
        let file = fs::read(self.0.as_ref()?).ok()?;
        let (sum, content) = file.split_at_checked(digest(&[]).len())?;
        (sum == digest(&[content]).as_bytes()).then(|| content.to_vec())
    }

    /// Returns what the file holds, after making it if need be. Of the processes that ask at once,
    /// one makes it.
    pub fn get_or_make<E>(&self, make: impl FnOnce() -> Result<Vec<u8>, E>) -> Result<Vec<u8>, E> {
        if let Some(content) = self.read() {
            return Ok(content);
        }
        let _turn = self.lock();
        if let Some(content) = self.read() {
            return Ok(content);
        }
        let content = make()?;
        let _ = self.write(&content);
        Ok(content)
    }

    fn path(&self) -> io::Result<(&PathBuf, &std::path::Path)> {
        let path = self.0.as_ref().ok_or(io::ErrorKind::NotFound)?;
        let folder = path.parent().ok_or(io::ErrorKind::NotFound)?;
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        Ok((path, folder))
    }

    fn lock(&self) -> io::Result<Turn> {
        let path = self.path()?.0.with_extension("lock");
        let file = File::create(&path)?;
        file.lock()?;
        Ok(Turn { file, path })
    }

    fn write(&self, content: &[u8]) -> io::Result<()> {
        let (path, folder) = self.path()?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(digest(&[content]).as_bytes())?;
        file.write_all(content)?;
        file.persist(path)?;
        Ok(())
    }
}

/// Whoever has had a turn removes the lock's file, since a latecomer creates it again.
struct Turn {
    file: File,
    path: PathBuf,
}

impl Drop for Turn {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
        // Closing the file would not unlock it while a forked child still has it open.
        let _ = self.file.unlock();
    }
}
