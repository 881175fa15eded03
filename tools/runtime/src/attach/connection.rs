//! A connection to the manager of a job that spans machines.
//!
//! Each end proves that it has the run's secret without sending it. What follows is not encrypted.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use hmac_sha256::HMAC;
use serde::Serialize;
use serde::de::DeserializeOwned;
use socket2::{SockRef, TcpKeepalive};

/// How long the other end may take to answer before it has proved itself.
const PATIENCE: Duration = Duration::from_secs(20);
/// A machine that has gone sends nothing, not even the end of its connections.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new().with_time(PATIENCE).with_interval(Duration::from_secs(2));

/// Blocks, and carries whole messages.
pub struct Connection(pub TcpStream);

/// A secret for one run.
pub fn new_secret() -> io::Result<String> {
    Ok(genz_capture::to_hex(&random()?))
}

impl Connection {
    pub fn to(manager: SocketAddr, secret: &str) -> io::Result<Self> {
        Self::prove(TcpStream::connect_timeout(&manager, PATIENCE)?, secret, ["rank", "manager"])
    }

    pub fn accepted(stream: TcpStream, secret: &str) -> io::Result<Self> {
        Self::prove(stream, secret, ["manager", "rank"])
    }

    /// Each proof names its role and both challenges, so it is of no use in any other exchange. Messages have no
    /// versions of their own, so it names the release too.
    fn prove(mut stream: TcpStream, secret: &str, [role, other_role]: [&str; 2]) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        SockRef::from(&stream).set_tcp_keepalive(&KEEPALIVE)?;
        let mut swap =
            |mut bytes: [u8; 32]| stream.write_all(&bytes).and_then(|()| stream.read_exact(&mut bytes)).map(|()| bytes);
        let claim = |role: &str, own: [u8; 32], other: [u8; 32]| {
            [env!("CARGO_PKG_VERSION").as_bytes(), role.as_bytes(), &own, &other].concat()
        };
        let ours = random()?;
        let theirs = swap(ours)?;
        let proof = swap(HMAC::mac(claim(role, ours, theirs), secret))?;
        if !HMAC::verify(claim(other_role, theirs, ours), secret, &proof) {
            return Err(io::Error::other("it has the secret of another run, or is of another release of genz"));
        }
        stream.set_read_timeout(None)?;
        Ok(Self(stream))
    }

    pub fn send(&self, message: &impl Serialize) -> io::Result<()> {
        let body = postcard::to_stdvec(message).map_err(io::Error::other)?;
        (&self.0).write_all(&[&(body.len() as u64).to_le_bytes()[..], &body].concat())
    }

    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<T> {
        let (mut len, mut body) = ([0; 8], Vec::new());
        (&self.0).read_exact(&mut len)?;
        (&self.0).take(u64::from_le_bytes(len)).read_to_end(&mut body)?;
        postcard::from_bytes(&body).map_err(io::Error::other)
    }
}

fn random() -> io::Result<[u8; 32]> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).map_err(|error| io::Error::other(error.to_string()))?;
    Ok(bytes)
}
