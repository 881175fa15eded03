//! The commands of a fabric that stays up, and of one that is split among machines.

use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Write};
use std::path::PathBuf;
use std::process::{self, Stdio};
use std::sync::Arc;

use genz_fabric::driver::Faults;
use genz_fabric::units::parse_chance;
use genz_lab::Scenario;
use genz_runtime::daemon::{self, Location, Request, RuntimeDir, Supervisor};
use genz_runtime::{Partition, RunOptions};

use super::process::exit_like;
use super::show;
use crate::failure::{Failure, Status};
use crate::invocation::Invocation;
use crate::output::{print, print_json};
use crate::runs::flags::{FabricFlags, Link, RunFlags};
use crate::runs::{scenarios, single};

/// Names the fabric that commands mean when `--name` is left out. `genz exec` sets it.
const FABRIC_VARIABLE: &str = "GENZ_FABRIC";
/// Tells a `genz up` that it is the background process of another.
const BACKGROUND_VARIABLE: &str = "GENZ_UP_IN_BACKGROUND";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Start a fabric that stays up, for your own programs and for IP
    #[command(after_help = "Examples:
  genz up --topology tree:2x4
  genz up --name lossy --topology star:4 --loss 1%
  genz up --topology two.toml --only alpha --vxlan beta=192.0.2.2")]
    Up(Up),
    /// Show a fabric's nodes, groups and counters, and whom each open collective waits for
    #[command(after_help = "Examples:\n  genz status\n  genz status --name lossy --json\n  genz status --all")]
    Status {
        #[command(flatten)]
        which: FabricName,
        /// List every fabric of yours
        #[arg(long, conflicts_with_all = ["name", "json"])]
        all: bool,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Run a command inside a node, with its interfaces and its attach socket
    #[command(after_help = "Examples:
  genz exec e0 -- ping 10.64.0.8
  genz exec s0 -- dumpcap -i s0-s1 -w trunk.pcapng
  genz exec e3 -- ./my-program")]
    Exec {
        #[command(flatten)]
        which: FabricName,
        /// An endpoint or a switch
        node: String,
        /// The command and its arguments. Its exit status becomes this one's
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<std::ffi::OsString>,
    },
    /// Change the faults of a running fabric's links, or kill a node
    #[command(after_help = "Examples:
  genz fault --loss 1% --reorder 1%
  genz fault --link s0-s1 --down
  genz fault --clear
  genz fault --kill a1")]
    Fault(Fault),
    /// Start or stop a capture of every link of a running fabric
    #[command(after_help = "Examples:\n  genz capture run.pcapng\n  genz capture --stop")]
    Capture {
        #[command(flatten)]
        which: FabricName,
        /// The pcapng file, which is written when the capture stops
        #[arg(required_unless_present = "stop")]
        file: Option<PathBuf>,
        /// Stop the capture in progress
        #[arg(long, conflicts_with = "file")]
        stop: bool,
    },
    /// End a fabric, and every command that runs in it
    #[command(after_help = "Examples:\n  genz down\n  genz down --name lossy\n  genz down --all")]
    Down {
        #[command(flatten)]
        which: FabricName,
        /// End every fabric of yours
        #[arg(long, conflicts_with = "name")]
        all: bool,
    },
    /// Run one node, or one host's nodes, of a fabric whose other nodes run elsewhere
    ///
    /// Give every machine the same topology and workload. Links between machines have no authentication: keep them
    /// on a trusted network.
    #[command(after_help = "Examples:
  genz node s0 all-reduce --topology star:2 --interface e0-s0=eth1 --interface e1-s0=eth2
  genz node e0 all-reduce --topology star:2 --interface e0-s0=eth1
  mpirun -H alpha,beta genz node auto all-reduce --topology two.toml")]
    Node(Node),
}

#[derive(clap::Args)]
pub struct FabricName {
    /// The fabric's name [default: $GENZ_FABRIC, or default]
    #[arg(long, short)]
    name: Option<String>,
}

#[derive(clap::Args)]
pub struct Up {
    #[command(flatten)]
    which: FabricName,
    /// Stay in the foreground, until Ctrl-C
    #[arg(long)]
    foreground: bool,
    /// Run only a node, a list of nodes, a host of the topology, or `auto` as in `genz node`
    #[arg(long, value_name = "PART")]
    only: Option<String>,
    #[command(flatten)]
    links: Links,
    #[command(flatten)]
    flags: FabricFlags,
}

#[derive(clap::Args)]
pub struct Node {
    /// A node, a list of nodes, a host of the topology, or `auto`: the host with this machine's name, or else the one
    /// at this process's rank under mpirun or srun
    part: String,
    /// A collective, a scenario or a schedule, as for `genz run`. Without it the nodes run until Ctrl-C, as a fabric
    /// named for the part
    what: Option<PathBuf>,
    /// Print the report of this machine's ranks as one JSON object
    #[arg(long, requires = "what")]
    json: bool,
    #[command(flatten)]
    links: Links,
    #[command(flatten)]
    flags: RunFlags,
}

#[derive(clap::Args)]
struct Links {
    /// What joins this machine's namespaces
    #[arg(long, value_enum, ignore_case = true, default_value_t)]
    link: Link,
    /// Carry a link that leaves this machine on one of its Ethernet interfaces. Repeatable
    #[arg(long, value_name = "LINK=NAME", value_parser = pair)]
    interface: Vec<(String, String)>,
    /// Carry a link, or all links to a host, by VXLAN to ADDRESS[:PORT]. Repeatable [default: the host's name]
    #[arg(long, value_name = "LINK|HOST=ADDRESS", value_parser = pair)]
    vxlan: Vec<(String, String)>,
}

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("change").required(true).multiple(true)))]
pub struct Fault {
    #[command(flatten)]
    which: FabricName,
    /// The link whose faults are replaced, as s0-s1 [default: every link]
    #[arg(long)]
    link: Option<String>,
    /// Chance that a packet is lost
    #[arg(long, value_name = "CHANCE", value_parser = parse_chance, group = "change")]
    loss: Option<f64>,
    /// Chance that a packet arrives twice
    #[arg(long, value_name = "CHANCE", value_parser = parse_chance, group = "change")]
    duplicate: Option<f64>,
    /// Chance that a packet is held back for a bounded time
    #[arg(long, value_name = "CHANCE", value_parser = parse_chance, group = "change")]
    reorder: Option<f64>,
    /// Chance that a bit of a packet flips
    #[arg(long, value_name = "CHANCE", value_parser = parse_chance, group = "change")]
    corrupt: Option<f64>,
    /// Carry nothing. Routes and later groups avoid it until it is cleared
    #[arg(long, group = "change")]
    down: bool,
    /// No faults
    #[arg(long, group = "change", conflicts_with_all = ["loss", "duplicate", "reorder", "corrupt", "down"])]
    clear: bool,
    /// Stop a node for good. Routes and later groups avoid it
    #[arg(long, value_name = "NODE", group = "change")]
    #[arg(conflicts_with_all = ["link", "loss", "duplicate", "reorder", "corrupt", "down", "clear"])]
    kill: Option<String>,
}

pub fn run(command: Command, invocation: &Invocation) -> Result<Status, Failure> {
    match command {
        Command::Up(args) => up(&args, invocation)?,
        Command::Status { all: true, .. } => list()?,
        Command::Status { which, json, .. } => return status(&which.dir()?, json),
        Command::Exec { which, node, command } => exec(&which.dir()?, node, &command)?,
        Command::Fault(args) => fault(args)?,
        Command::Capture { which, file, .. } => capture(&which.dir()?, file)?,
        Command::Down { all: true, .. } => RuntimeDir::all()?.iter().map(down).fold(Ok(()), Result::and)?,
        Command::Down { which, .. } => down(&which.dir()?)?,
        Command::Node(args) => return node(&args),
    }
    Ok(Status::Success)
}

impl FabricName {
    fn dir(&self) -> Result<RuntimeDir, Failure> {
        let name = self.name.clone().or_else(|| std::env::var(FABRIC_VARIABLE).ok());
        Ok(RuntimeDir::named(name.as_deref().unwrap_or("default"))?)
    }
}

impl Links {
    fn partition(&self, only: Option<&str>) -> Partition {
        Partition { only: only.map(str::to_owned), interfaces: self.interface.clone(), vxlans: self.vxlan.clone() }
    }
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("write it as e0-s0=eth1, or beta=192.0.2.2")?;
    Ok((key.trim().to_owned(), value.trim().to_owned()))
}

fn up(args: &Up, invocation: &Invocation) -> Result<(), Failure> {
    let mut scenario = Scenario::default();
    args.flags.apply(&mut scenario)?;
    scenario.driver = args.links.link.into();
    let (dir, partition) = (args.which.dir()?, args.links.partition(args.only.as_deref()));
    if args.foreground {
        serve_in_foreground(&dir, &scenario, &partition)
    } else if std::env::var_os(BACKGROUND_VARIABLE).is_some() {
        serve_in_background(&dir, &scenario, &partition)
    } else {
        let status = start_background_process(invocation)?;
        print(|out| show::greeting(out, &status))
    }
}

fn serve_in_foreground(dir: &RuntimeDir, scenario: &Scenario, partition: &Partition) -> Result<(), Failure> {
    let supervisor = Supervisor::start(dir.lock()?, scenario, partition)?;
    // The fabric is of use whether or not anyone reads this.
    Ok(daemon::serve(supervisor, |fabric| {
        drop(fabric.status().map(|status| print(|out| show::greeting(out, &status))))
    })?)
}

/// Runs this same command again, and gives what it says once its fabric is up.
fn start_background_process(Invocation { program, arguments }: &Invocation) -> Result<daemon::Status, Failure> {
    let failed = |error| Failure::run(format_args!("the fabric's supervisor did not start: {error}. Try --foreground"));
    let mut command = process::Command::new(&program[0]);
    command.args(&program[1..]).args(arguments).env(BACKGROUND_VARIABLE, "1");
    let mut child =
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().map_err(failed)?;
    let mut said = BufReader::new(child.stdout.take().expect("it was piped"));
    let status = daemon::parse_answer(&mut said).map_err(failed)?;
    if status.is_err() {
        child.wait().map_err(failed)?;
    }
    Ok(status?)
}

/// Standard output is the pipe to the command that waits for this one.
fn serve_in_background(dir: &RuntimeDir, scenario: &Scenario, partition: &Partition) -> Result<(), Failure> {
    let tell = |answer: genz_lab::Result<daemon::Status>| io::stdout().write_all(&daemon::answer_line(answer));
    let started = dir.lock().and_then(|lock| {
        // Without a log or a session of its own, the fabric still works.
        let _ = (File::create(dir.log()).map(nix::unistd::dup2_stderr), nix::unistd::setsid());
        Supervisor::start(lock, scenario, partition)
    });
    let served = started.and_then(|supervisor| {
        daemon::serve(supervisor, |fabric| {
            // Whoever asked was interrupted, and will take the fabric not to have started.
            if tell(fabric.status()).is_err() {
                let _ = nix::sys::signal::raise(nix::sys::signal::SIGTERM);
            }
        })
    });
    served.or_else(|error| tell(Err(error))).map_err(Failure::output)
}

fn status(dir: &RuntimeDir, json: bool) -> Result<Status, Failure> {
    let status: daemon::Status = dir.ask(Request::Status)?;
    let printed = if json { print_json(&status) } else { print(|out| show::status(out, &status)) };
    let has_crashed = status.nodes.iter().any(|node| node.state == daemon::State::Crashed);
    Status::of(!has_crashed).after(printed)
}

fn list() -> Result<(), Failure> {
    let dirs = RuntimeDir::all()?;
    print(|out| {
        dirs.iter().try_for_each(|dir| match dir.ask(Request::Status) {
            Ok(status) => show::headline(out, &status),
            Err(error) => writeln!(out, "{}: {error}", dir.name()),
        })
    })
}

fn exec(dir: &RuntimeDir, node: String, words: &[std::ffi::OsString]) -> Result<(), Failure> {
    let place: Location = dir.ask(Request::Locate(node))?;
    let mut command = process::Command::new(&words[0]);
    command.args(&words[1..]).env(daemon::RUNTIME_VARIABLE, dir.root()).env(FABRIC_VARIABLE, dir.name());
    command
        .env("GENZ_NODE", &place.name)
        .env_remove("GENZ_SOCKET")
        .envs(place.socket.map(|path| ("GENZ_SOCKET", path)));
    genz_linux::enter_node(place.pid, true).map_err(Failure::run)?;
    let status = genz_linux::run_in_node(&mut command).map_err(|error| {
        let hint = if error.kind() == ErrorKind::NotFound { ". Is it installed, and on the PATH?" } else { "" };
        Failure::usage(format_args!("cannot run {}: {error}{hint}", words[0].display()))
    })?;
    exit_like(status)
}

fn fault(args: Fault) -> Result<(), Failure> {
    let [loss, duplicate, reorder, corrupt] =
        [args.loss, args.duplicate, args.reorder, args.corrupt].map(|chance| chance.unwrap_or(0.0));
    let faults = Request::Faults(args.link, Faults { loss, duplicate, reorder, corrupt, down: args.down });
    Ok(args.which.dir()?.ask(args.kill.map_or(faults, Request::Kill))?)
}

fn capture(dir: &RuntimeDir, file: Option<PathBuf>) -> Result<(), Failure> {
    let file = file.map(std::path::absolute).transpose().map_err(Failure::usage)?;
    if let Some(path) =
        file.as_ref().filter(|path| path.to_str().is_none() || path.metadata().is_ok_and(|found| !found.is_file()))
    {
        return Err(Failure::usage(format_args!(
            "cannot capture to {}: give a plain file, with a name in UTF-8",
            path.display()
        )));
    }
    let finished: Option<PathBuf> = dir.ask(Request::Capture(file))?;
    print(|out| finished.iter().try_for_each(|path| writeln!(out, "wrote {}", path.display())))
}

fn down(dir: &RuntimeDir) -> Result<(), Failure> {
    let words = if dir.down()? { "is down" } else { "was not up" };
    print(|out| writeln!(out, "{} {words}", dir.name()))
}

fn node(args: &Node) -> Result<Status, Failure> {
    let partition = args.links.partition(Some(&args.part));
    let Some(what) = &args.what else {
        let mut scenario = Scenario::default();
        args.flags.apply(&mut scenario)?;
        scenario.driver = args.links.link.into();
        let dir = RuntimeDir::named(&args.part.replace(',', ".")).or_else(|_| RuntimeDir::named("node"))?;
        return serve_in_foreground(&dir, &scenario, &partition).map(|()| Status::Success);
    };
    let mut scenario = scenarios::named(what, &args.flags)?;
    scenario.driver = args.links.link.into();
    let signal = Arc::default();
    let options =
        RunOptions { partition: Some(&partition), signal: Some(Arc::clone(&signal)), ..RunOptions::default() };
    let ending = single::print_report(&genz_lab::run_with(&scenario, options)?, args.json);
    single::end_by(&signal);
    ending
}
