//! `genz launch`: a fabric, and a process for each of its ranks.

use std::ffi::OsString;
use std::net::{Ipv4Addr, TcpListener};
use std::process::{Command, ExitStatus, Stdio};

use genz_lab::Span;
use genz_runtime::attach::JobFabric;

use super::job::{JobArgs, most_often_last};
use super::process::Job;
use crate::failure::{Failure, Status};

/// Run a program on every rank of a fabric, as torchrun would
///
/// Starts a fabric on namespaces and a process for each rank, with RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT set.
/// With the genz package installed, init_process_group("genz") puts PyTorch's collectives on the fabric. If a rank
/// fails, the others are ended. Without --topology, the fabric is a star of --ranks, or of one rank for each core.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  genz launch --topology tree:2x2 -- python train.py\n  \
    genz launch --topology clos:2x2x2 --recover --kill s2@10s -- python train.py\n  \
    genz launch --ranks 4 --record trace -- python train.py && genz sim trace --rate 400Gb/s")]
pub struct Args {
    /// The longest that a rank stays in one collective [default: what the program asks for]
    #[arg(long, value_name = "TIME", value_parser = super::job::parse_timeout)]
    timeout: Option<Span>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
    #[command(flatten)]
    job: JobArgs,
}

pub fn run(args: &Args) -> Result<Status, Failure> {
    let scenario = args.job.scenario(None)?;
    args.job.prepare()?;
    let mut fabric = JobFabric::open(&scenario)?;
    let mut ranks = args.start(&fabric)?;
    let mut ends = Vec::new();
    let served = fabric.serve(|| {
        ends = Vec::from_iter(ranks.iter_mut().map(Job::status));
        ends.iter().all(Option::is_some) || ends.iter().flatten().any(|end| !end.success()) || ranks[0].is_interrupted()
    });
    // Those that fail from here on only follow, so they are not named.
    let failures = failures(&ends);
    Job::end_all(&mut ranks).map_err(Failure::run)?;
    let (stats, last_counts) = served.and_then(|()| fabric.close())?;
    let summary = most_often_last(&last_counts, "collectives").map(|line| format!("genz: {line}")).unwrap_or_default();
    args.job.conclude(&fabric, &stats, "launch", &summary, &failures)
}

/// What to say of a job whose ranks have ended so, or not yet.
fn failures(ends: &[Option<ExitStatus>]) -> Vec<String> {
    let ended = || (0..).zip(ends).filter_map(|(rank, end)| Some((rank, (*end)?)));
    let failed = ended().filter(|(_, end)| !end.success()).map(|(rank, end)| format!("rank {rank} failed ({end})"));
    let (mut lines, gone) =
        (Vec::from_iter(failed), Vec::from_iter(ended().filter(|it| it.1.success()).map(|it| it.0)));
    match (lines.is_empty(), gone.len()) {
        (true, count) if count < ends.len() => lines.push("the job was interrupted".into()),
        (false, 1..) => lines.push(format!("these ranks had exited before that: {}", genz_scenario::rank_list(&gone))),
        _ => {}
    }
    lines
}

impl Args {
    fn start(&self, fabric: &JobFabric) -> Result<Vec<Job>, Failure> {
        let free = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).and_then(|listener| listener.local_addr());
        let master = free.map_err(|cause| Failure::run(format_args!("cannot find a free port: {cause}")))?;
        let sockets = fabric.sockets();
        let size = sockets.len().to_string();
        let start = |(rank, socket): (usize, _)| {
            let (mut command, number) = (Command::new(&self.command[0]), rank.to_string());
            command.args(&self.command[1..]).stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() });
            command.envs(["RANK", "LOCAL_RANK", "ROLE_RANK"].map(|name| (name, &number)));
            command.envs(["WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"].map(|name| (name, &size)));
            command.envs([("GROUP_RANK", "0"), ("GROUP_WORLD_SIZE", "1")]);
            command.envs([("MASTER_ADDR", master.ip().to_string()), ("MASTER_PORT", master.port().to_string())]);
            // Ranks that each take every core would crowd out one another, and the fabric.
            command.env("OMP_NUM_THREADS", std::env::var_os("OMP_NUM_THREADS").unwrap_or("1".into()));
            command.env("GENZ_SOCKET", socket).env("GENZ_ALGORITHM", self.job.algorithm.name());
            command.envs(self.timeout.map(|timeout| ("GENZ_TIMEOUT", format!("{}ps", timeout.as_ps()))));
            command.envs(self.job.record.as_ref().map(|_| ("GENZ_RECORD_FOLDER", fabric.folder())));
            Job::start_leader(&mut command)
                .map_err(|cause| Failure::usage(format_args!("cannot start {}: {cause}", self.command[0].display())))
        };
        sockets.iter().enumerate().map(start).collect()
    }
}
