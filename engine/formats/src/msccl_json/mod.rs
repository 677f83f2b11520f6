//! The algorithm, collective and topology files of msccl-tools.

mod collective;
mod read;
mod topology;
mod write;

pub use collective::{multi_root, read_collective};
pub use read::{Algorithm, read_algorithm};
use serde::Deserialize;
use serde::de::DeserializeOwned;
pub use topology::{MSCCL_UNIT, read_msccl, topology_in, write_msccl};
pub use write::write_algorithm;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Names the line and column.
    #[error("not valid msccl-tools JSON: {0}")]
    Json(serde_json::Error),
    #[error("this is an msccl-tools `{found}` file, and `{wanted}` is needed")]
    OtherType { found: String, wanted: &'static str },
    #[error(transparent)]
    Topology(#[from] crate::error::Error),
    #[error(transparent)]
    Collective(#[from] collsynth_model::CollectiveError),
    #[error("{0}")]
    Invalid(String),
    #[error("msccl-tools JSON holds a schedule, and this plan has only a program")]
    NoSchedule,
}

impl From<serde_json::Error> for Error {
    fn from(cause: serde_json::Error) -> Self {
        Self::Json(cause)
    }
}

/// Reads a file whose `msccl_type` is `wanted`.
fn parse<T: DeserializeOwned>(text: &str, wanted: &'static str) -> Result<T, Error> {
    #[derive(Deserialize)]
    struct Tagged {
        msccl_type: String,
    }
    let text = text.trim_start_matches('\u{feff}');
    let Tagged { msccl_type: found } = serde_json::from_str(text)?;
    if found != wanted {
        return Err(Error::OtherType { found, wanted });
    }
    Ok(serde_json::from_str(text)?)
}
