//! Packets to text and back: `decode`, `encode`, the Wireshark dissector, and the formats for other languages.

mod decode;
mod decoded;
mod encode;
mod filter;
mod formats;
mod pipe;
mod records;
mod text;
mod values;

use std::path::PathBuf;

pub use pipe::{Streams, read_failure};

use crate::failure::{Failure, Status};
use crate::output::print_or_write;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show the Gen-Z packets in a capture, a hex dump, a hardware trace or on an interface
    ///
    /// The input is told by its content: pcap, pcapng, hex or an OHB trace, plain or in gzip, zstd or lz4.
    /// Collective, LDM and encapsulation bodies are this project's own, and are labelled so.
    #[command(after_help = "Examples:
  genz decode run.pcapng
  genz decode run.pcapng --kind all-reduce --link e0-s0 --tree
  echo '8000001c 00000000 00000000 00a8691b' | genz decode - --json
  tcpdump -i any -U -w - ether proto 0x88b5 | genz decode -
  genz decode --interface e0-s0 --duration 5s")]
    Decode(decode::DecodeArgs),
    /// Make packets from JSON, as hex or as a capture
    ///
    /// Reads what `genz decode --json` writes. Fields that are left out are 0, except that len, padcnt, pcrc, ecrc and
    /// the flags of optional parts are worked out. If those are given they are kept, with a warning if they are wrong.
    #[command(after_help = r#"Examples:
  echo '{"format": "Core64 Read", "fields": {"dcid": 5, "addr": "0x1000", "rdsize": 64}}' | genz encode
  genz decode run.pcapng --json | genz encode --recompute --capture copy.pcapng"#)]
    Encode(encode::EncodeArgs),
    /// Write a Wireshark dissector for these packets, in Lua
    #[command(after_help = "Examples:
  genz dissector --output genz.lua
  tshark -X lua_script:genz.lua -r run.pcapng -Y 'genz.kind == \"all-reduce\"'

Wireshark loads it at every start from ~/.local/lib/wireshark/plugins/.")]
    Dissector {
        /// Write it to this file [default: standard output]
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
    },
    Formats(formats::Args),
}

pub fn run(command: Command, streams: &Streams) -> Result<Status, Failure> {
    match command {
        Command::Decode(args) => decode::run(&args, streams),
        Command::Encode(args) => encode::run(&args, streams),
        Command::Dissector { output } => {
            print_or_write(output.as_deref(), &genz_capture::dissector::lua()).map(|()| Status::Success)
        }
        Command::Formats(args) => args.run(),
    }
}
