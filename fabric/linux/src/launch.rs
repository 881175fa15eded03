//! Starting a fabric's processes, and ending them. [`crate::process`] says why there is a keeper and an init.

use std::collections::HashMap;
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;

use genz_fabric::Time;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

use crate::error::{Error, Explain};
use crate::ipc::IpcChannel;
use crate::layout::Layout;
use crate::message::FromInit;
use crate::poller::{Poller, Wakeup};
use crate::wiring::{Attachment, Wiring};
use crate::{Clock, process};

/// A fabric's processes. Dropping it ends them all, and waits until they are gone.
pub(crate) struct ProcessTree {
    keeper: Pid,
    /// Brings [`FromInit`]s.
    pub lifeline: IpcChannel,
}

impl ProcessTree {
    /// Starts a process for each of `names`, wired as `layout` says, and hands each its channel from `far`.
    ///
    /// `body` runs in each process, and is told which. This returns before they have started.
    pub fn launch(
        layout: &Layout,
        names: &[&str],
        far: Vec<IpcChannel>,
        mut body: impl FnMut(usize, Vec<Attachment>, IpcChannel),
    ) -> Result<Self, Error> {
        let (lifeline, mut far_lifeline) = pair()?;
        let keeper = process::spawn("keeper", move || {
            process::close_all_but(far.iter().chain([&far_lifeline]).map(|end| end.as_fd().as_raw_fd()).collect());
            process::detach();
            let outcome = Wiring::begin(layout).and_then(|wiring| {
                process::isolate()?;
                let lifeline = &mut far_lifeline;
                process::spawn("init", move || {
                    if let Err(error) =
                        start(wiring, names, far, &mut body).and_then(|children| watch(&children, lifeline))
                    {
                        report_failure(lifeline, error);
                    }
                })
            });
            match outcome {
                Ok(init) => {
                    drop(far_lifeline);
                    process::reap(init);
                }
                Err(error) => report_failure(&mut far_lifeline, error),
            }
        })?;
        Ok(Self { keeper, lifeline })
    }
}

impl Drop for ProcessTree {
    fn drop(&mut self) {
        // Closing would not do if another thread's child held a copy of the socket just now.
        let _ = self.lifeline.stream().shutdown(Shutdown::Both);
        process::reap(self.keeper);
    }
}

pub(crate) fn pair() -> Result<(IpcChannel, IpcChannel), Error> {
    UnixStream::pair().and_then(|(a, b)| Ok((IpcChannel::new(a)?, IpcChannel::new(b)?))).context("make a socket pair")
}

fn report_failure(lifeline: &mut IpcChannel, error: Error) {
    // If this fails, nobody is left to tell.
    let _ = lifeline.push(&FromInit::Failed(error)).and_then(|()| lifeline.drain());
}

/// Init's first job: the namespaces, their links and their processes.
fn start(
    wiring: Wiring,
    names: &[&str],
    channels: Vec<IpcChannel>,
    body: &mut impl FnMut(usize, Vec<Attachment>, IpcChannel),
) -> Result<HashMap<Pid, usize>, Error> {
    let namespaces = wiring.finish()?;
    let mut children = HashMap::new();
    for (index, ((namespace, attachments), channel)) in namespaces.into_iter().zip(channels).enumerate() {
        namespace.enter()?;
        let child = process::spawn(names[index], || {
            let kept = attachments.iter().filter_map(Attachment::fd).chain([channel.as_fd().as_raw_fd()]);
            process::close_all_but(kept.collect());
            body(index, attachments, channel);
        })?;
        children.insert(child, index);
    }
    // Staying would keep the last node's interfaces alive after its death.
    process::Namespace::create()?;
    Ok(children)
}

/// Init's second job: saying how each child ended, until the supervisor has gone.
fn watch(children: &HashMap<Pid, usize>, lifeline: &mut IpcChannel) -> Result<(), Error> {
    let mut watching = || -> std::io::Result<()> {
        let deaths = SigSet::from(Signal::SIGCHLD);
        deaths.thread_block()?;
        let signals = SignalFd::with_flags(&deaths, SfdFlags::SFD_NONBLOCK)?;
        let mut poller = Poller::new(Clock::start())?;
        poller.add(&signals, Wakeup::Device(0))?;
        poller.add(&*lifeline, Wakeup::Channel(0))?;
        while lifeline.fill() {
            signals.read_signal()?;
            while let Some((child, how)) = next_death() {
                if let Some(&process) = children.get(&child) {
                    lifeline.push(&FromInit::Exited { process, how })?;
                }
            }
            lifeline.flush(&poller, Wakeup::Channel(0))?;
            poller.wait(Some(Time::NEVER), &mut Vec::new())?;
        }
        Ok(())
    };
    watching().context("watch the nodes' processes")
}

fn next_death() -> Option<(Pid, String)> {
    match waitpid(None, Some(WaitPidFlag::WNOHANG)).ok()? {
        WaitStatus::Exited(child, process::PANICKED) => Some((child, "it panicked".to_owned())),
        WaitStatus::Exited(child, status) => Some((child, format!("it exited with status {status}"))),
        WaitStatus::Signaled(child, signal, _) => Some((child, format!("it was killed by {signal}"))),
        _ => None,
    }
}
