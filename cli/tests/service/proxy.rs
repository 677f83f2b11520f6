//! A link on loopback that can lose what crosses it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};

pub struct Proxy {
    pub url: String,
    /// For calls, and for replies.
    lost: [Arc<AtomicBool>; 2],
    /// Only connections of the newest era carry anything.
    era: Arc<AtomicU32>,
}

impl Proxy {
    pub async fn to(url: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let proxy = Self {
            url: listener.local_addr().unwrap().to_string(),
            lost: Default::default(),
            era: Arc::default(),
        };
        let (target, [calls, replies]) =
            (url.trim_start_matches("http://").to_owned(), proxy.lost.clone());
        let era = proxy.era.clone();
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let Ok(server) = TcpStream::connect(&target).await else { continue };
                let (client, server) = (client.into_split(), server.into_split());
                tokio::spawn(pass(client.0, server.1, calls.clone(), era.clone()));
                tokio::spawn(pass(server.0, client.1, replies.clone(), era.clone()));
            }
        });
        proxy
    }

    /// As when a name has moved away from a dead machine.
    pub fn silence_open_connections(&self) {
        self.era.fetch_add(1, Ordering::SeqCst);
    }

    pub fn lose(&self, calls: bool, replies: bool) {
        self.lost[0].store(calls, Ordering::SeqCst);
        self.lost[1].store(replies, Ordering::SeqCst);
    }
}

async fn pass(
    mut from: OwnedReadHalf,
    mut to: OwnedWriteHalf,
    lost: Arc<AtomicBool>,
    era: Arc<AtomicU32>,
) {
    let (mut bytes, born) = (vec![0; 1 << 16], era.load(Ordering::SeqCst));
    let is_silent = || era.load(Ordering::SeqCst) != born;
    while let Ok(length @ 1..) = from.read(&mut bytes).await {
        let is_lost = lost.load(Ordering::SeqCst) || is_silent();
        if !is_lost && to.write_all(&bytes[..length]).await.is_err() {
            return;
        }
    }
    if is_silent() {
        std::future::pending().await
    }
}
