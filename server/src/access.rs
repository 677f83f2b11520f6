//! Who may make which calls, and how often.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::num::NonZeroU32;
use std::sync::Arc;

use axum::middleware::Next;
use base64::prelude::{BASE64_STANDARD, Engine};
use collsynth_proto::v1;
use governor::{DefaultKeyedRateLimiter, Quota};
use nix::unistd::Uid;
use sha2::{Digest, Sha256};
use tonic::service::Interceptor;
use tonic::{Code, Request, Status};

use crate::errors::status;
use crate::listener::Peer;
use crate::reloaded::Reloaded;
use crate::tokens::{Identity, Role, TokenHash, Tokens};

/// Of a caller whom a [`Gate`] has let in.
pub fn identity_of<T>(request: &Request<T>) -> Arc<Identity> {
    Arc::clone(request.extensions().get().expect("every service is behind the gate"))
}

impl Role {
    /// Fails unless the caller has this role or a higher one.
    pub fn require<T>(self, request: &Request<T>) -> Result<(), Status> {
        if identity_of(request).role >= self {
            return Ok(());
        }
        let message = format!("this call needs a token with the role {}", self.name());
        Err(status(Code::PermissionDenied, "ROLE_TOO_LOW", message))
    }
}

impl Identity {
    pub fn require_node(&self, node: &str) -> Result<(), Status> {
        if self.nodes.as_ref().is_none_or(|nodes| nodes.contains(node)) {
            return Ok(());
        }
        let message = format!("this token does not speak for the node {node:?}");
        Err(status(Code::PermissionDenied, "NOT_YOUR_NODE", message))
    }

    pub fn require_job(&self, job: &v1::JobSummary) -> Result<(), Status> {
        if self.role == Role::Operator || self.team == job.team {
            return Ok(());
        }
        let owner = if job.team.is_empty() { "the tokens without a name" } else { &job.team };
        let message = format!("job {} belongs to {owner}", job.id);
        Err(status(Code::PermissionDenied, "NOT_YOUR_JOB", message))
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
    tokens: Option<Arc<Reloaded<Tokens>>>,
    /// Everyone, where there are no tokens.
    anyone: Arc<Identity>,
    rates: DefaultKeyedRateLimiter<Caller>,
    calls_per_second: NonZeroU32,
}

impl Gate {
    pub fn new(tokens: Option<Arc<Reloaded<Tokens>>>, calls_per_second: NonZeroU32) -> Self {
        let rates = DefaultKeyedRateLimiter::keyed(Quota::per_second(calls_per_second));
        let anyone = Identity {
            role: Role::Operator,
            team: String::new(),
            nodes: None,
            label: String::new(),
        };
        Self { tokens, anyone: anyone.into(), rates, calls_per_second }
    }

    pub fn admitting(self: Arc<Self>, least: Role) -> impl Interceptor + Clone {
        move |mut request: Request<()>| {
            let (caller, identity) = self.identify(&request)?;
            if self.rates.check_key(&caller).is_err() {
                let message = format!("the limit is {} calls a second", self.calls_per_second);
                return Err(status(Code::ResourceExhausted, "RATE_LIMITED", message));
            }
            if request.extensions().get::<Change>().is_some() {
                // Every line that the call logs then says who made it.
                let by = match &caller {
                    Caller::Token(_) => identity.label.clone(),
                    Caller::Peer(Peer::Local(Some(user))) => format!("user {user}"),
                    Caller::Peer(Peer::Local(None)) => "a local user".into(),
                    Caller::Peer(Peer::Remote(address)) => address.to_string(),
                };
                tracing::Span::current().record("by", by);
            }
            request.extensions_mut().insert(identity);
            request.extensions_mut().insert(caller);
            least.require(&request).map(|()| request)
        }
    }

    pub fn forget_idle_callers(&self) {
        self.rates.retain_recent();
    }

    fn identify(&self, request: &Request<()>) -> Result<(Caller, Arc<Identity>), Status> {
        let Some(tokens) = &self.tokens else {
            let peer = request.extensions().get().copied().unwrap_or(Peer::Local(None));
            let owners = [0, Uid::effective().as_raw()].map(|user| Peer::Local(Some(user)));
            let is_guest = matches!(peer, Peer::Local(_)) && !owners.contains(&peer);
            if is_guest && request.extensions().get::<Change>().is_some() {
                let message =
                    "this server has no tokens, so only its own user and root may change things";
                return Err(status(Code::PermissionDenied, "ROLE_TOO_LOW", message));
            }
            return Ok((Caller::Peer(peer), self.anyone.clone()));
        };
        let refuse = |reason, message| status(Code::Unauthenticated, reason, message);
        let header = request.metadata().get("authorization");
        let token = header
            .and_then(|header| token_in(header.to_str().ok()?))
            .ok_or_else(|| refuse("TOKEN_MISSING", "this server needs a token (--token-file)"))?;
        let hash: TokenHash = Sha256::digest(token.trim()).into();
        let identity = tokens.now().0.get(&hash).cloned();
        let identity = identity
            .ok_or_else(|| refuse("TOKEN_UNKNOWN", "the server does not know this token"))?;
        Ok((Caller::Token(hash), identity))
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
