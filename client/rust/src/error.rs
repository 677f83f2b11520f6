use std::error::Error as _;

use tonic::{Code, Status, TimeoutExpired};
use tonic_types::StatusExt;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The URL, the token file or the CA file.
    #[error("{0}")]
    Options(String),
    #[error("cannot reach the server at {url}: {cause}")]
    #[non_exhaustive]
    Unreachable { url: String, cause: String },
    /// The server's own answer.
    #[error("{message}")]
    #[non_exhaustive]
    Status { code: Code, message: String, reason: Option<String> },
    #[error("the file that the server sent for plan {id} has the hash {found}")]
    #[non_exhaustive]
    WrongHash { id: String, found: String },
    #[error("the server's answer lacks a field")]
    Incomplete,
}

impl Error {
    /// Whether the caller has to change something before trying again.
    pub fn is_bad_request(&self) -> bool {
        matches!(
            self.code(),
            Code::InvalidArgument
                | Code::NotFound
                | Code::AlreadyExists
                | Code::OutOfRange
                | Code::FailedPrecondition
                | Code::Unauthenticated
                | Code::PermissionDenied
        )
    }

    /// Whether the same call may succeed after a pause.
    pub fn is_transient(&self) -> bool {
        matches!(self.code(), Code::Unavailable | Code::ResourceExhausted)
    }

    pub fn code(&self) -> Code {
        match self {
            Error::Options(_) => Code::InvalidArgument,
            Error::Unreachable { .. } => Code::Unavailable,
            Error::Status { code, .. } => *code,
            Error::WrongHash { .. } => Code::DataLoss,
            Error::Incomplete => Code::Internal,
        }
    }

    /// The server's stable name for the error, such as `QUEUE_FULL`.
    pub fn reason(&self) -> Option<String> {
        let Error::Status { reason, .. } = self else { return None };
        reason.clone()
    }

    pub(crate) fn of(url: &str, status: Status) -> Self {
        // Only a status that was made on this side, from a broken connection, has a source.
        match status.source() {
            Some(source) if root_cause(source) == TimeoutExpired(()).to_string() => Self::answered(
                Status::deadline_exceeded(format!("{url} has not answered within the deadline")),
            ),
            Some(source) => Self::unreachable(url, source),
            None if status.message().is_empty() || status.code() == Code::Unimplemented => {
                let message = format!("{url} does not offer this call: {}", status.code());
                Self::answered(Status::new(status.code(), message))
            }
            None => Self::answered(status),
        }
    }

    fn answered(status: Status) -> Self {
        let reason = status.get_details_error_info().map(|info| info.reason);
        Error::Status { code: status.code(), message: status.message().into(), reason }
    }

    pub(crate) fn unreachable(url: &str, error: &dyn std::error::Error) -> Self {
        Error::Unreachable { url: url.to_owned(), cause: root_cause(error) }
    }
}

/// The outer layers of a transport error say only "transport error".
pub(crate) fn root_cause(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}
