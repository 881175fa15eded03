//! The supervisor's loop: its control socket, its signals and its nodes, on tokio.

use std::fs::{self, Permissions};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use genz_scenario::{Error, Result};
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Interest};
use tokio::net::{UnixListener, UnixStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use super::Supervisor;
use super::control::{Envelope, Request, VERSION, answer_line};

/// How long a client may take over its request, or over reading the answer.
const CLIENT_TIME: Duration = Duration::from_secs(10);
const MAX_REQUEST_BYTES: u64 = 64 << 10;

/// Serves a fabric until it is told to go down, by request or by signal. `ready` is called once it can be reached.
pub fn serve(mut supervisor: Supervisor, ready: impl FnOnce(&mut Supervisor)) -> Result<()> {
    // Only now, after the nodes have been forked.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(cannot_serve)?;
    runtime.block_on(async {
        let asker = answer_requests(&mut supervisor, ready).await;
        let finished = supervisor.finish();
        if let Ok(Some(mut asker)) = asker {
            reply(&mut asker, &answer_line(finished.clone())).await;
            return finished;
        }
        asker.and(finished)
    })
}

/// Gives the client that asked for the end, if it was not a signal.
async fn answer_requests(
    supervisor: &mut Supervisor,
    ready: impl FnOnce(&mut Supervisor),
) -> Result<Option<UnixStream>> {
    let [interrupt, terminate, hangup] =
        [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()].map(signal);
    let (mut interrupt, mut terminate) = (interrupt.map_err(cannot_serve)?, terminate.map_err(cannot_serve)?);
    let mut hangup = hangup.map_err(cannot_serve)?;
    let path = supervisor.lock.dir.control_socket();
    let listener = UnixListener::bind(&path).map_err(cannot_serve)?;
    fs::set_permissions(&path, Permissions::from_mode(0o600)).map_err(cannot_serve)?;
    let nodes = supervisor.as_fd().try_clone_to_owned().map_err(cannot_serve)?;
    // SAFETY: an `OwnedFd` keeps its one descriptor open until it is dropped.
    let nodes = unsafe { AsyncFd::register_with_interest(nodes, Interest::READABLE) }.map_err(Error::run)?;
    let (sender, mut requests) = mpsc::channel(16);
    tokio::spawn(accept(listener, sender));
    ready(supervisor);

    loop {
        let pause = Duration::from_nanos(supervisor.catch_up()?.as_ns());
        tokio::select! {
            Some((request, mut client)) = requests.recv() => {
                let is_last = matches!(request, Request::Down);
                let answer = answer(supervisor, request);
                if is_last {
                    reply(&mut client, &answer).await;
                    return Ok(Some(client));
                }
                tokio::spawn(async move { reply(&mut client, &answer).await });
            }
            guard = nodes.readable() => guard.map_err(cannot_serve)?.clear_ready(),
            () = sleep(pause) => {}
            _ = interrupt.recv() => return Ok(None),
            _ = terminate.recv() => return Ok(None),
            _ = hangup.recv() => return Ok(None),
        }
    }
}

fn answer(supervisor: &mut Supervisor, request: Request) -> Vec<u8> {
    match request {
        Request::Status => answer_line(supervisor.status()),
        Request::Locate(node) => answer_line(supervisor.locate(&node)),
        Request::Faults(link, faults) => answer_line(supervisor.set_faults(link.as_deref(), faults)),
        Request::Kill(node) => answer_line(supervisor.kill(&node)),
        Request::Capture(path) => answer_line(supervisor.capture(path)),
        Request::Down => answer_line(Ok(())),
    }
}

/// Reads each client's request in a task of its own, so that a silent client holds up nobody.
async fn accept(listener: UnixListener, requests: mpsc::Sender<(Request, UnixStream)>) {
    loop {
        let Ok((mut client, _)) = listener.accept().await else {
            // Out of descriptors, until some client's time is up.
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        let requests = requests.clone();
        tokio::spawn(async move {
            match timeout(CLIENT_TIME, read_request(&mut client)).await {
                Ok(Ok(request)) => drop(requests.send((request, client)).await),
                Ok(Err(error)) => reply(&mut client, &answer_line::<()>(Err(error))).await,
                Err(_) => {}
            }
        });
    }
}

async fn read_request(client: &mut UnixStream) -> Result<Request> {
    // The folder's mode keeps others out already. This holds if someone has loosened it.
    if client.peer_cred().map_err(Error::run)?.uid() != nix::unistd::geteuid().as_raw() {
        return Err(Error::input("only the user who started a fabric can control it"));
    }
    let mut line = Vec::new();
    BufReader::new(client.take(MAX_REQUEST_BYTES)).read_until(b'\n', &mut line).await.map_err(Error::run)?;
    match serde_json::from_slice(&line) {
        Ok(Envelope { version: VERSION, request }) => Ok(request),
        _ => Err(Error::input("the fabric does not understand the request: use the release of genz that started it")),
    }
}

/// A client that has gone, or does not read, goes without.
async fn reply(client: &mut UnixStream, line: &[u8]) {
    let _ = timeout(CLIENT_TIME, client.write_all(line)).await;
}

fn cannot_serve(error: io::Error) -> Error {
    Error::run(format_args!("cannot serve the control socket: {error}"))
}
