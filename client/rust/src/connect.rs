use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint};
use tonic::{Request, Status};

use crate::Error;
use crate::error::root_cause;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A server that is silent for twice this long is taken to be down.
const KEEP_ALIVE: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "clap", derive(clap::Args))]
pub struct ConnectOptions {
    /// A file that holds your token for the server
    #[cfg_attr(feature = "clap", arg(long, env = "COLLSYNTH_TOKEN_FILE", value_name = "FILE"))]
    pub token_file: Option<PathBuf>,
    /// PEM certificates to trust for an https server, in place of the system's
    #[cfg_attr(feature = "clap", arg(long, env = "COLLSYNTH_CA_FILE", value_name = "FILE"))]
    pub ca_file: Option<PathBuf>,
    /// Send the token without TLS, also to another machine
    #[cfg_attr(feature = "clap", arg(long, env = "COLLSYNTH_INSECURE"))]
    #[cfg_attr(feature = "clap", arg(value_parser = clap::builder::FalseyValueParser::new()))]
    pub insecure: bool,
}

pub(crate) type Connection = InterceptedService<Channel, Authorization>;

#[derive(Clone)]
pub(crate) struct Authorization(Option<AsciiMetadataValue>);

impl Interceptor for Authorization {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(header) = &self.0 {
            request.metadata_mut().insert("authorization", header.clone());
        }
        Ok(request)
    }
}

pub(crate) async fn open(url: &str, options: &ConnectOptions) -> Result<Connection, Error> {
    let header = options.token_file.as_deref().map(read_token).transpose()?;
    let endpoint = endpoint(url, options.ca_file.as_deref())?
        .connect_timeout(CONNECT_TIMEOUT)
        .http2_keep_alive_interval(KEEP_ALIVE)
        .keep_alive_timeout(KEEP_ALIVE);
    if header.is_some() && !options.insecure && !is_private(&endpoint) {
        return Err(Error::Options(format!(
            "anyone on the way to {url} could read the token: use https://, or else --insecure"
        )));
    }
    let channel = endpoint.connect().await.map_err(|error| Error::unreachable(url, &error))?;
    Ok(InterceptedService::new(channel, Authorization(header)))
}

/// Whether what is sent there is encrypted, or stays on this machine.
fn is_private(endpoint: &Endpoint) -> bool {
    let host = endpoint.uri().host().unwrap_or_default().trim_matches(['[', ']']);
    endpoint.uri().scheme_str() == Some("https")
        || host.eq_ignore_ascii_case("localhost")
        || host.parse::<IpAddr>().is_ok_and(|ip| ip.to_canonical().is_loopback())
}

fn endpoint(url: &str, ca_file: Option<&Path>) -> Result<Endpoint, Error> {
    let malformed = || {
        Error::Options(format!(
            "`{url}` is not a server's address: write HOST:PORT, http://HOST:PORT or \
             https://HOST:PORT"
        ))
    };
    let whole = if url.contains("://") { url.to_owned() } else { format!("http://{url}") };
    let endpoint = Endpoint::from_shared(whole).map_err(|_| malformed())?;
    let tls = match (endpoint.uri().scheme_str(), ca_file) {
        (Some("http"), None) => return Ok(endpoint),
        (Some("http"), Some(_)) => {
            return Err(Error::Options(format!("a CA file needs an https:// address, not {url}")));
        }
        (Some("https"), None) => ClientTlsConfig::new().with_native_roots(),
        (Some("https"), Some(path)) => {
            ClientTlsConfig::new().ca_certificate(Certificate::from_pem(read(path)?))
        }
        _ => return Err(malformed()),
    };
    let cannot = |error| Error::Options(format!("cannot set up TLS: {}", root_cause(&error)));
    endpoint.tls_config(tls).map_err(cannot)
}

fn read_token(path: &Path) -> Result<AsciiMetadataValue, Error> {
    let text = read(path)?;
    let token = text.trim_start_matches('\u{feff}').trim();
    if token.is_empty() || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(Error::Options(format!(
            "{} must hold one token and nothing else",
            path.display()
        )));
    }
    let mut header = AsciiMetadataValue::try_from(format!("Bearer {token}"))
        .expect("visible ASCII is a valid header");
    header.set_sensitive(true);
    Ok(header)
}

fn read(path: &Path) -> Result<String, Error> {
    std::fs::read_to_string(path)
        .map_err(|error| Error::Options(format!("cannot read {}: {error}", path.display())))
}
