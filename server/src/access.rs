//! Who may make which calls, and how often.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::num::NonZeroU32;
use std::str::FromStr;
use std::sync::Arc;

use axum::middleware::Next;
use base64::prelude::{BASE64_STANDARD, Engine};
use governor::{DefaultKeyedRateLimiter, Quota};
use nix::unistd::Uid;
use sha2::{Digest, Sha256};
use tonic::service::Interceptor;
use tonic::{Code, Request, Status};

use crate::errors::status;
use crate::listener::Peer;

const SHORTEST_TOKEN: usize = 16;

/// Each role may do all that those before it may.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Agent,
    Scheduler,
    Operator,
}

impl Role {
    const ALL: [Role; 3] = [Role::Agent, Role::Scheduler, Role::Operator];

    fn name(self) -> &'static str {
        match self {
            Role::Agent => "agent",
            Role::Scheduler => "scheduler",
            Role::Operator => "operator",
        }
    }

    /// Fails unless the caller, whom a [`Gate`] has let in, has this role or a higher one.
    pub fn require<T>(self, request: &Request<T>) -> Result<(), Status> {
        if request.extensions().get().is_some_and(|role: &Role| *role >= self) {
            return Ok(());
        }
        let message = format!("this call needs a token with the role {}", self.name());
        Err(status(Code::PermissionDenied, "ROLE_TOO_LOW", message))
    }
}

/// Looking up a token's hash takes a time that says nothing about the token.
type TokenHash = [u8; 32];

#[derive(Debug, PartialEq)]
pub struct Tokens(HashMap<TokenHash, Role>);

/// It never quotes the file, any word of which may be a token.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum TokensError {
    #[error("line {0}: write a role (agent, scheduler or operator), a space and a token")]
    Malformed(usize),
    #[error("line {0}: a token needs at least {SHORTEST_TOKEN} visible ASCII characters")]
    Weak(usize),
    #[error("line {0}: this token is on an earlier line too")]
    Repeated(usize),
    #[error("there are no tokens in it")]
    Empty,
}

impl FromStr for Tokens {
    type Err = TokensError;

    /// One `ROLE TOKEN` a line. A word that starts with `#` starts a comment.
    fn from_str(text: &str) -> Result<Self, TokensError> {
        let mut tokens = HashMap::new();
        for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines()) {
            let words = line.split_whitespace().take_while(|word| !word.starts_with('#'));
            let (role, token) = match words.collect::<Vec<_>>()[..] {
                [] => continue,
                [role, token] => (role, token),
                _ => return Err(TokensError::Malformed(number)),
            };
            let role = Role::ALL.into_iter().find(|known| known.name().eq_ignore_ascii_case(role));
            let role = role.ok_or(TokensError::Malformed(number))?;
            if token.len() < SHORTEST_TOKEN || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
                return Err(TokensError::Weak(number));
            }
            if tokens.insert(Sha256::digest(token).into(), role).is_some() {
                return Err(TokensError::Repeated(number));
            }
        }
        if tokens.is_empty() { Err(TokensError::Empty) } else { Ok(Self(tokens)) }
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Caller {
    Token(TokenHash),
    Peer(Peer),
}

/// Tells apart those who share the queue.
pub fn caller_of<T>(request: &Request<T>) -> i64 {
    let mut hasher = DefaultHasher::new();
    request.extensions().get::<Caller>().hash(&mut hasher);
    hasher.finish().cast_signed()
}

/// Marks a call that does more than read, or ask for plans.
#[derive(Clone)]
struct Change;

pub async fn note_change(
    mut request: axum::extract::Request,
    next: Next,
) -> axum::response::Response {
    let (service, method) = request.uri().path().rsplit_once('/').unwrap_or_default();
    let reads = method.starts_with("Get") || method.starts_with("List");
    if !reads && service != "/collsynth.v1.Planner" {
        request.extensions_mut().insert(Change);
    }
    next.run(request).await
}

/// Checks a call's headers, before its message is read.
pub struct Gate {
    tokens: Option<Tokens>,
    rates: DefaultKeyedRateLimiter<Caller>,
    calls_per_second: NonZeroU32,
}

impl Gate {
    pub fn new(tokens: Option<Tokens>, calls_per_second: NonZeroU32) -> Self {
        let rates = DefaultKeyedRateLimiter::keyed(Quota::per_second(calls_per_second));
        Self { tokens, rates, calls_per_second }
    }

    pub fn admitting(self: Arc<Self>, least: Role) -> impl Interceptor + Clone {
        move |mut request: Request<()>| {
            let (caller, role) = self.identify(&request)?;
            if self.rates.check_key(&caller).is_err() {
                let message = format!("the limit is {} calls a second", self.calls_per_second);
                return Err(status(Code::ResourceExhausted, "RATE_LIMITED", message));
            }
            request.extensions_mut().insert(role);
            request.extensions_mut().insert(caller);
            least.require(&request).map(|()| request)
        }
    }

    pub fn forget_idle_callers(&self) {
        self.rates.retain_recent();
    }

    fn identify(&self, request: &Request<()>) -> Result<(Caller, Role), Status> {
        let Some(Tokens(tokens)) = &self.tokens else {
            let peer = request.extensions().get().copied().unwrap_or(Peer::Local(None));
            let owners = [0, Uid::effective().as_raw()].map(|user| Peer::Local(Some(user)));
            let is_guest = matches!(peer, Peer::Local(_)) && !owners.contains(&peer);
            if is_guest && request.extensions().get::<Change>().is_some() {
                let message =
                    "this server has no tokens, so only its own user and root may change things";
                return Err(status(Code::PermissionDenied, "ROLE_TOO_LOW", message));
            }
            return Ok((Caller::Peer(peer), Role::Operator));
        };
        let refuse = |reason, message| status(Code::Unauthenticated, reason, message);
        let header = request.metadata().get("authorization");
        let token = header
            .and_then(|header| token_in(header.to_str().ok()?))
            .ok_or_else(|| refuse("TOKEN_MISSING", "this server needs a token (--token-file)"))?;
        let hash: TokenHash = Sha256::digest(token.trim()).into();
        let role = tokens.get(&hash);
        let role =
            role.ok_or_else(|| refuse("TOKEN_UNKNOWN", "the server does not know this token"))?;
        Ok((Caller::Token(hash), *role))
    }
}

/// A browser sends the token as the password, with any name.
fn token_in(authorization: &str) -> Option<String> {
    let (scheme, value) = authorization.split_once(' ')?;
    match &*scheme.to_lowercase() {
        "bearer" => Some(value.into()),
        "basic" => {
            let pair = String::from_utf8(BASE64_STANDARD.decode(value.trim()).ok()?).ok()?;
            Some(pair.split_once(':')?.1.into())
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tokens_file_reads_alike_however_it_was_saved() {
        let clean =
            "agent 0123456789abcdef\noperator fedcba98765432#0\n".parse::<Tokens>().unwrap();
        let saved =
            "\u{feff}# ours\r\n\r\n Agent\t0123456789abcdef # nodes\r\nOPERATOR  fedcba98765432#0";
        assert_eq!(saved.parse(), Ok(clean));
    }

    #[test]
    fn a_bad_tokens_file_is_refused_by_line() {
        for (text, error) in [
            ("# none\n", TokensError::Empty),
            ("\n0123456789abcdef", TokensError::Malformed(2)),
            ("0123456789abcdef agent", TokensError::Malformed(1)),
            ("agent 0123456789abcdef nodes", TokensError::Malformed(1)),
            ("agent secret", TokensError::Weak(1)),
            ("agent 0123456789abcdef\noperator 0123456789abcdef", TokensError::Repeated(2)),
        ] {
            assert_eq!(text.parse::<Tokens>(), Err(error), "{text}");
        }
    }
}
