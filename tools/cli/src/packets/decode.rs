//! `genz decode`.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use genz_capture::{Counts, Found, Frame, Interface, Pairing, ReadError, Reader};
use genz_fabric::units;
use genz_wire::collective::DataType;

use super::decoded::Decoded;
use super::filter::PacketFilter;
use super::pipe::{Streams, read_failure};
use super::{records, text};
use crate::failure::{Failure, Status};

#[derive(clap::Args)]
pub struct DecodeArgs {
    /// A capture, hex or a trace; `-` is standard input
    #[arg(required_unless_present = "interface", conflicts_with = "interface")]
    file: Option<PathBuf>,
    /// Read frames from a network interface as they pass
    #[arg(short, long, value_name = "NAME")]
    interface: Option<String>,
    /// Stop reading the interface after this long, such as 5s [default: never]
    #[arg(long, value_name = "TIME", conflicts_with = "file")]
    duration: Option<units::Duration>,
    /// Stop after showing this many packets [default: all]
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Show every field, with its bit positions, and the packet in hex
    #[arg(short = 'V', long, group = "style")]
    tree: bool,
    /// Write a line of JSON for each packet, which `genz encode` reads
    #[arg(long, group = "style")]
    json: bool,
    /// Write a table, with a row for each packet
    #[arg(long, group = "style")]
    csv: bool,
    /// Show payloads that do not name their type as values of this one [default: as bytes]
    #[arg(long = "type", value_name = "TYPE")]
    data_type: Option<DataType>,
    /// Read collective, LDM and encapsulation bodies in a hardware trace as this project's
    #[arg(long)]
    project_layout: bool,
    /// Exit with status 1 if any packet is damaged
    #[arg(long)]
    strict: bool,
    #[command(flatten)]
    filter: PacketFilter,
}

struct Decoder<'a> {
    args: &'a DecodeArgs,
    output: &'a Streams,
    pairing: Pairing,
    clock: text::TimeOrigin,
    packets: u64,
    shown: u64,
    damaged: u64,
}

pub fn run(args: &DecodeArgs, output: &Streams) -> Result<Status, Failure> {
    let path = args.file.as_deref().or(args.interface.as_deref().map(Path::new)).unwrap_or(Path::new("-"));
    let mut reader = match &args.interface {
        Some(name) => listen(name, args.duration, output)?,
        None => Reader::new(output.open_input(path)?).map_err(|error| read_failure(path, &error))?,
    };
    if args.project_layout {
        reader.assume_own_bodies();
    }
    if args.csv {
        output.append(records::csv_header)?;
    }
    let (pairing, clock) = Default::default();
    let mut decoder = Decoder { args, output, pairing, clock, packets: 0, shown: 0, damaged: 0 };
    let stopped = decoder.read(&mut reader)?;
    output.flush()?;
    if stopped.is_none() || decoder.packets > 0 {
        decoder.remark(reader.counts());
    }
    match stopped {
        Some(error) => Err(read_failure(path, &error)),
        None => Ok(Status::of(!args.strict || decoder.damaged == 0)),
    }
}

impl Decoder<'_> {
    /// Shows packets until the input ends or fails, and gives the failure.
    fn read(&mut self, reader: &mut Reader<'_>) -> Result<Option<ReadError>, Failure> {
        loop {
            let frame = match reader.next_frame() {
                Ok(Some(frame)) => frame,
                Ok(None) => return Ok(None),
                Err(error) => return Ok(Some(error)),
            };
            for found in frame.packets() {
                self.show(&frame, &found)?;
                if Some(self.shown) == self.args.count {
                    return Ok(None);
                }
            }
            if self.args.interface.is_some() {
                self.output.flush()?;
            }
        }
    }

    fn show(&mut self, frame: &Frame<'_>, found: &Found<'_>) -> Result<(), Failure> {
        let mut item = Decoded::new(frame, found, self.args.data_type);
        self.packets += 1;
        self.damaged += u64::from(item.error.is_some());
        // Packets that are filtered out are paired too, so that a filter changes no line that it lets through.
        if let (Some(packet), None) = (item.packet, item.error) {
            item.relation = self.pairing.relate(frame, packet);
        }
        let time_ns = self.clock.read(frame.time_ns);
        if !self.args.filter.passes(&item) {
            return Ok(());
        }
        self.shown += 1;
        self.output.append(|out| match self.args {
            DecodeArgs { json: true, .. } => records::json(out, &item),
            DecodeArgs { csv: true, .. } => records::csv(out, &item),
            DecodeArgs { tree: true, .. } => text::tree(out, &item, time_ns),
            _ => text::line(out, &item, time_ns),
        })
    }

    /// Says on standard error what the output leaves out.
    fn remark(&self, counts: Counts) {
        if self.packets == 0 {
            self.output.note("no Gen-Z packets were found");
        } else if self.shown == 0 {
            self.output.note(format!("none of the {} packets passes the filters", self.packets));
        }
        if counts.foreign > 0 {
            self.output.note(format!("frames of other protocols, ignored: {} of {}", counts.foreign, counts.frames));
        }
        if let Some(link_type) = counts.foreign_link_type {
            self.output.note(format!("an interface has link type {link_type}; only Ethernet, SLL and SLL2 are read"));
        }
        if counts.orphan_lines > 0 {
            self.output
                .note(format!("trace lines whose packet's first line is missing, ignored: {}", counts.orphan_lines));
        }
        if self.damaged > 0 {
            self.output.note(format!("packets with an error: {} of {}", self.damaged, self.packets));
        }
    }
}

fn listen(name: &str, duration: Option<units::Duration>, output: &Streams) -> Result<Reader<'static>, Failure> {
    let interface = Interface::open(name, Duration::from_millis(50)).map_err(Failure::usage)?;
    output.note(format!("listening on {name}"));
    let until = duration.map(|duration| Instant::now() + Duration::from_nanos(duration.0.as_ns()));
    Ok(Reader::live(interface, until))
}
