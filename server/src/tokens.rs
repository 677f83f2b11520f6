//! The tokens file, and what each token stands for.

use std::collections::{HashMap, HashSet};
use std::str::FromStr;
use std::sync::Arc;

use collsynth_proto::is_name;
use collsynth_topology::parse_hosts;
use sha2::{Digest, Sha256};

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

    pub fn name(self) -> &'static str {
        match self {
            Role::Agent => "agent",
            Role::Scheduler => "scheduler",
            Role::Operator => "operator",
        }
    }
}

#[derive(Debug, PartialEq)]
pub struct Identity {
    pub role: Role,
    /// Whom its jobs belong to. Callers without a name are one team, whose name is empty.
    pub team: String,
    /// The nodes that it may speak for, unless that is any.
    pub nodes: Option<HashSet<String>>,
    /// For the log.
    pub label: String,
}

impl Identity {
    /// An agent's name is the list of its nodes.
    fn new(role: Role, name: Option<&str>, hash: &TokenHash) -> Option<Self> {
        let label = name.map_or_else(|| format!("#{}", hex::encode(&hash[..4])), String::from);
        let (team, nodes) = match (role, name) {
            (_, None) => ("", None),
            (Role::Agent, Some(list)) => ("", Some(parse_hosts(list).ok()?.into_iter().collect())),
            (_, Some(name)) if !is_name(name) => return None,
            (Role::Scheduler, Some(name)) => (name, Some(HashSet::new())),
            (Role::Operator, Some(name)) => (name, None),
        };
        Some(Self { role, team: team.into(), nodes, label: format!("{} {label}", role.name()) })
    }
}

/// Looking up a token's hash takes a time that says nothing about the token.
pub type TokenHash = [u8; 32];

#[derive(Debug, PartialEq)]
pub struct Tokens(pub(crate) HashMap<TokenHash, Arc<Identity>>);

/// It never quotes the file, any word of which may be a token.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum TokensError {
    #[error("line {0}: write a role (agent, scheduler or operator), a token, and perhaps a name")]
    Malformed(usize),
    #[error("line {0}: a token needs at least {SHORTEST_TOKEN} visible ASCII characters")]
    Weak(usize),
    #[error("line {0}: this token is on an earlier line too")]
    Repeated(usize),
    #[error(
        "line {0}: a name has letters, digits, dots, dashes and underscores, and an agent's lists its nodes, such as gpu[01-08]"
    )]
    BadName(usize),
    #[error("there are no tokens in it")]
    Empty,
}

impl FromStr for Tokens {
    type Err = TokensError;

    /// One `ROLE TOKEN [NAME]` a line. A word that starts with `#` starts a comment.
    fn from_str(text: &str) -> Result<Self, TokensError> {
        let mut tokens = HashMap::new();
        for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines()) {
            let words = line.split_whitespace().take_while(|word| !word.starts_with('#'));
            let (role, token, name) = match words.collect::<Vec<_>>()[..] {
                [] => continue,
                [role, token] => (role, token, None),
                [role, token, name] => (role, token, Some(name)),
                _ => return Err(TokensError::Malformed(number)),
            };
            let role = Role::ALL.into_iter().find(|known| known.name().eq_ignore_ascii_case(role));
            let role = role.ok_or(TokensError::Malformed(number))?;
            if token.len() < SHORTEST_TOKEN || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
                return Err(TokensError::Weak(number));
            }
            let hash = Sha256::digest(token).into();
            let identity = Identity::new(role, name, &hash).ok_or(TokensError::BadName(number))?;
            if tokens.insert(hash, identity.into()).is_some() {
                return Err(TokensError::Repeated(number));
            }
        }
        if tokens.is_empty() { Err(TokensError::Empty) } else { Ok(Self(tokens)) }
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
            ("agent 0123456789abcdef two names", TokensError::Malformed(1)),
            ("agent 0123456789abcdef gpu[1-", TokensError::BadName(1)),
            ("scheduler 0123456789abcdef <b>", TokensError::BadName(1)),
            ("agent secret", TokensError::Weak(1)),
            ("agent 0123456789abcdef\noperator 0123456789abcdef", TokensError::Repeated(2)),
        ] {
            assert_eq!(text.parse::<Tokens>(), Err(error), "{text}");
        }
    }
}
