//! The statuses that the proto's comments promise.

use std::collections::HashMap;
use std::fmt::Display;

use collsynth_store::{Entry, Error, Reason, State};
use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

/// A status travels in a header, which clients limit to a few KiB, and may quote the caller.
const LONGEST_MESSAGE: usize = 800;

pub fn status(code: Code, reason: &str, message: impl Display) -> Status {
    let mut message = message.to_string();
    message.truncate(message.floor_char_boundary(LONGEST_MESSAGE));
    tracing::debug!(?code, reason, "{message}");
    let details = ErrorDetails::with_error_info(reason, "collsynth", HashMap::new());
    Status::with_error_details(code, message, details)
}

pub fn invalid(message: impl Display) -> Status {
    status(Code::InvalidArgument, "BAD_REQUEST", message)
}

pub fn over_limit(message: impl Display) -> Status {
    status(Code::InvalidArgument, "OVER_LIMIT", message)
}

pub fn stopping() -> Status {
    status(Code::Unavailable, "SERVER_STOPPING", "the server is stopping")
}

pub fn panicked(panic: tokio::task::JoinError) -> Status {
    status(Code::Internal, "INTERNAL", panic)
}

pub fn evicted() -> Status {
    status(Code::Aborted, "ENTRY_EVICTED", "an operator has evicted the request")
}

pub fn of_store(error: Error) -> Status {
    let (code, reason) = match error {
        Error::Database(_) => {
            // The cause may name hosts and users, so it is for the log alone.
            tracing::warn!("{error}");
            let message = "the server cannot use its database at the moment";
            return status(Code::Unavailable, "DATABASE_UNAVAILABLE", message);
        }
        Error::Malformed(_) | Error::Ambiguous(_) => return invalid(error),
        Error::NotFound(_) => (Code::NotFound, "NOT_FOUND"),
        Error::Banned(_) => (Code::FailedPrecondition, "PLAN_BANNED"),
        Error::Pinned => (Code::FailedPrecondition, "ENTRY_PINNED"),
        Error::InUse(_) => (Code::FailedPrecondition, "ENTRY_IN_USE"),
        Error::JobDiffers(_) => (Code::AlreadyExists, "JOB_DIFFERS"),
        Error::NameTaken { .. } => (Code::AlreadyExists, "NAME_TAKEN"),
        Error::JobOver(_) => (Code::FailedPrecondition, "JOB_OVER"),
        Error::CannotRun(_) => (Code::FailedPrecondition, "CANNOT_RUN"),
        Error::Damaged => (Code::DataLoss, "PLAN_DAMAGED"),
        Error::QueueFull(_) => (Code::ResourceExhausted, "QUEUE_FULL"),
    };
    status(code, reason, error)
}

/// Fails if the work on an entry has ended and left no plan.
pub fn check_has_hope(entry: &Entry) -> Result<(), Status> {
    let reason = entry.failure_reason.as_deref().unwrap_or_default();
    let message = entry.failure_message.as_deref().unwrap_or_default();
    Err(match entry.state {
        _ if entry.plan.is_some() => return Ok(()),
        State::Queued | State::Running => return Ok(()),
        State::Failed if reason == Reason::NoMethodApplies.name() => {
            status(Code::InvalidArgument, reason, message)
        }
        State::Failed => status(Code::Aborted, reason, format!("the synthesis failed: {message}")),
        State::Cancelled => {
            status(Code::Aborted, "SYNTHESIS_CANCELLED", "an operator has cancelled the synthesis")
        }
        State::Done => status(
            Code::FailedPrecondition,
            "PLAN_BANNED",
            "every plan found for this request is banned: use NCCL, or ask for another method",
        ),
    })
}
