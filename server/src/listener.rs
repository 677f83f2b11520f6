//! Takes connections: within the limit of open files, through TLS, and knowing the local user.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, SystemTime};

use anyhow::Context as _;
use futures::{Stream, StreamExt, stream};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{ServerConfig, crypto};
use tonic::transport::server::Connected;
use x509_cert::Certificate;
use x509_cert::der::Decode;

use crate::reloaded::Reloaded;

/// For the database, the solvers and the logs, which callers must not be able to starve.
const RESERVED_FILES: u64 = 128;
const HANDSHAKE_TIME: Duration = Duration::from_secs(30);
const COMPLAINT_PAUSE: Duration = Duration::from_secs(10);
const ERROR_PAUSE: Duration = Duration::from_millis(100);

pub struct Tls {
    acceptor: TlsAcceptor,
    /// When the server's own certificate expires.
    pub(crate) expiry: SystemTime,
}

impl Tls {
    /// Takes a certificate chain and its key, both as PEM.
    pub fn new(certificates: &[u8], key: &[u8]) -> anyhow::Result<Self> {
        let chain = CertificateDer::pem_slice_iter(certificates).collect::<Result<Vec<_>, _>>()?;
        let own = Certificate::from_der(chain.first().context("there is no certificate")?)?;
        let expiry = own.tbs_certificate.validity.not_after.to_system_time();
        #[expect(deprecated, reason = "it is the provider that the clients and sqlx link")]
        let ring = crypto::ring::default_provider();
        let mut config = ServerConfig::builder_with_provider(ring.into())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, PrivateKeyDer::from_pem_slice(key)?)?;
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        Ok(Self { acceptor: Arc::new(config).into(), expiry })
    }
}

/// Who is at the other end of a connection.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Peer {
    /// A process of this machine, with its user if that could be found.
    Local(Option<u32>),
    Remote(IpAddr),
}

trait Transport: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Transport for T {}

pub struct Connection {
    transport: Box<dyn Transport>,
    peer: Peer,
    _room: OwnedSemaphorePermit,
}

/// Also raises this process's limit of open files as far as it may.
pub fn connections(
    listener: TcpListener,
    tls: Option<Arc<Reloaded<Tls>>>,
    finds_users: bool,
) -> io::Result<impl Stream<Item = io::Result<Connection>>> {
    let (_, files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, files, files)?;
    let most = files.min(u32::MAX.into()).saturating_sub(RESERVED_FILES).max(1) as usize;
    let door = Door { listener, room: Arc::new(Semaphore::new(most)), most, complained: None };
    let accepted = stream::unfold(door, async |mut door| Some((door.accept().await, door)));
    let greeted = accepted.map(move |(socket, room)| {
        let tls = tls.as_ref().map(|tls| tls.now());
        tokio::time::timeout(HANDSHAKE_TIME, greet(socket, room, tls, finds_users))
    });
    Ok(greeted.buffer_unordered(usize::MAX).filter_map(async |met| met.ok()?.ok().map(Ok)))
}

struct Door {
    listener: TcpListener,
    room: Arc<Semaphore>,
    most: usize,
    complained: Option<std::time::Instant>,
}

impl Door {
    /// A caller for whom there is no room is turned away at once, and can try another server.
    async fn accept(&mut self) -> (TcpStream, OwnedSemaphorePermit) {
        loop {
            let trouble = match self.listener.accept().await {
                Ok((socket, _)) => match self.room.clone().try_acquire_owned() {
                    Ok(room) => return (socket, room),
                    Err(_) => format!("{} are open: raise the limit of open files", self.most),
                },
                Err(error) => {
                    tokio::time::sleep(ERROR_PAUSE).await;
                    error.to_string()
                }
            };
            if self.complained.is_none_or(|when| when.elapsed() > COMPLAINT_PAUSE) {
                tracing::error!("cannot take a connection: {trouble}");
                self.complained = Some(std::time::Instant::now());
            }
        }
    }
}

async fn greet(
    socket: TcpStream,
    room: OwnedSemaphorePermit,
    tls: Option<Arc<Tls>>,
    finds_users: bool,
) -> io::Result<Connection> {
    socket.set_nodelay(true)?;
    let [theirs, ours] = [socket.peer_addr()?, socket.local_addr()?].map(canonical);
    let peer = match theirs.ip().is_loopback() || theirs.ip() == ours.ip() {
        true if finds_users => {
            Peer::Local(tokio::task::spawn_blocking(move || owner_of(theirs, ours)).await?)
        }
        true => Peer::Local(None),
        false => Peer::Remote(theirs.ip()),
    };
    let transport: Box<dyn Transport> = match tls {
        Some(tls) => Box::new(tls.acceptor.accept(socket).await?),
        None => Box::new(socket),
    };
    Ok(Connection { transport, peer, _room: room })
}

/// The user of the socket with these two ends, from the kernel's tables.
fn owner_of(local: SocketAddr, remote: SocketAddr) -> Option<u32> {
    let owner = |line: &str| {
        let fields: Vec<_> = line.split_whitespace().collect();
        let [_, from, to, _, _, _, _, user, _, inode, ..] = fields[..] else { return None };
        // A socket that was closed has no inode, and is listed as root's.
        let is_it = (address(from)?, address(to)?) == (local, remote) && inode != "0";
        is_it.then(|| user.parse().ok())?
    };
    // A table that changes while it is read can skip a line.
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].repeat(3);
    tables.iter().find_map(|table| std::fs::read_to_string(table).ok()?.lines().find_map(owner))
}

/// Such as `0100007F:1D2E`: the address as 32-bit words in this machine's byte order, and the port.
fn address(text: &str) -> Option<SocketAddr> {
    let (words, port) = text.split_once(':')?;
    let words = hex::decode(words).ok()?;
    let words = words.as_chunks().0.iter();
    let bytes: Vec<_> = words.flat_map(|&word| u32::from_be_bytes(word).to_ne_bytes()).collect();
    let ip = <[u8; 4]>::try_from(&bytes[..]).map(IpAddr::from);
    let ip = ip.or_else(|_| <[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from)).ok()?;
    Some(canonical(SocketAddr::new(ip, u16::from_str_radix(port, 16).ok()?)))
}

fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

impl Connected for Connection {
    type ConnectInfo = Peer;

    fn connect_info(&self) -> Peer {
        self.peer
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.transport).poll_read(context, buffer)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.transport).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.transport).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.transport).poll_shutdown(context)
    }
}
