//! How ranks on several nodes talk: through a hub, in the process that made their unique id.
//!
//! The hub's port and a secret lie in the end of the id, which NCCL does not use. A rank without
//! this library never looks there, and is never sent anything that it does not expect. Only the
//! ranks' decisions pass through the hub, and none of the job's data.

mod frame;
mod link;
mod server;

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

use serde::{Deserialize, Serialize};

pub use self::frame::{Answer, Said};
pub use self::link::Link;
use crate::real;
use crate::roll_call::UniqueId;

/// NCCL's own fields take the first 40 bytes of an id.
const MARK_START: usize = 64;
/// From this version on, NCCL clears the bytes that it does not use.
const FIRST_TO_CLEAR: i32 = 22300;
const MARK: &[u8; 10] = b"collsynth1";

type Secret = [u8; 16];

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Hub {
    address: SocketAddr,
    secret: Secret,
}

impl Hub {
    /// Starts this process's hub if need be, and names it in a new id. Without one, the id stays as
    /// it is.
    pub fn mark(id: &mut UniqueId) {
        // A later NCCL may have a use for these bytes.
        let is_unused =
            real::version() < FIRST_TO_CLEAR || id.0[MARK_START..].iter().all(|&it| it == 0);
        let root = root_of(id).filter(|_| is_unused);
        let Some(Hub { address, secret }) = root.and_then(|root| server::start(root).ok()) else {
            return;
        };
        let mark = [&MARK[..], &address.port().to_be_bytes(), &secret].concat();
        id.0[MARK_START..][..mark.len()].copy_from_slice(&mark);
    }

    pub fn of(id: &UniqueId) -> Option<Self> {
        let (port, rest) = id.0[MARK_START..].strip_prefix(MARK)?.split_first_chunk()?;
        let mut address = root_of(id)?;
        address.set_port(u16::from_be_bytes(*port));
        Some(Self { address, secret: *rest.first_chunk()? })
    }
}

/// Where NCCL's own ranks first meet, so all can reach that host. An id has 8 bytes of magic, and
/// then a `sockaddr_in` or a `sockaddr_in6`.
fn root_of(UniqueId(id): &UniqueId) -> Option<SocketAddr> {
    let socket = &id[8..];
    match i32::from(u16::from_ne_bytes(*socket.first_chunk()?)) {
        libc::AF_INET => Some((Ipv4Addr::from(*socket[4..].first_chunk::<4>()?), 0).into()),
        libc::AF_INET6 => {
            let scope = u32::from_ne_bytes(*socket[24..].first_chunk()?);
            Some(
                SocketAddrV6::new(Ipv6Addr::from(*socket[8..].first_chunk::<16>()?), 0, 0, scope)
                    .into(),
            )
        }
        _ => None,
    }
}
