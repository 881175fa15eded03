//! The tables of `docs/wire.md` come from the table of formats. `UPDATE=1 cargo test -p genz-wire manual` remakes them.

use std::fmt::Write;

use genz_wire::Operation;
use genz_wire::ack::reason;
use genz_wire::format::{ACKED, Format, Origin, Section, Slice, Style};

const MARK: &str = "<!-- All below is generated: UPDATE=1 cargo test -p genz-wire manual -->\n";

#[test]
fn the_manual_has_the_current_tables() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/wire.md");
    let page = std::fs::read_to_string(path).unwrap();
    let (prose, tables) = page.split_once(MARK).expect("the page has the mark");
    if std::env::var_os("UPDATE").is_some() {
        return std::fs::write(path, format!("{prose}{MARK}{}", all_tables())).unwrap();
    }
    assert!(tables == all_tables(), "docs/wire.md is out of date; run UPDATE=1 cargo test -p genz-wire manual");
}

#[test]
fn the_manual_explains_every_field_of_the_project() {
    let page = include_str!("../../../docs/wire.md").split_once(MARK).unwrap().0;
    let own = Format::all().iter().filter(|format| format.origin() == Origin::Project).flat_map(Format::fields);
    for field in own.filter(|field| field.style != Style::Reserved) {
        assert!(page.contains(&format!("`{}`", field.name)), "{} is not explained", field.name);
    }
}

fn all_tables() -> String {
    let mut page = String::from(
        "\n## Bit tables\n\nA row is one 32-bit word, from its least significant bit. `name` 4-7 means bits 4 to 7 of \
         that word, and `_` is reserved.\nWords are numbered as if no optional part were present.\n",
    );
    let header = Format::all()[0].sections()[0];
    page += &table("The common header (Gen-Z 1.1)", &[header], |_| "Gen-Z 1.1");
    page += "\nEach format's own 12 bits fill word 2.\n";
    let mut shown: Vec<&[Section]> = Vec::new();
    for format in Format::all() {
        if !shown.contains(&format.sections()) {
            shown.push(format.sections());
            page += &format_table(format);
        }
    }
    page += &table("The `nexthdr` of an acknowledgment of a collective request (project)", &[ACKED], |_| "project");
    page + &codes() + &opcodes()
}

fn format_table(format: &Format) -> String {
    let alike = Format::all().iter().filter(|other| other.sections() == format.sections());
    let names: Vec<&str> = alike.map(Format::name).collect();
    let is_ours = format.origin() == Origin::Project;
    let title = format!("{} ({})", names.join(", "), if is_ours { "project" } else { "Gen-Z 1.1" });
    table(&title, &format.sections()[1..], |word| match word.last().map(|slice| slice.name) {
        _ if !is_ours => "Gen-Z 1.1",
        Some("ssid" | "nexthdr") => "Gen-Z 1.1",
        Some("ecrc") => "project; `ecrc` Gen-Z 1.1",
        _ => "project",
    })
}

fn table(title: &str, sections: &[Section], origin: impl Fn(&[Slice]) -> &'static str) -> String {
    let mut table = format!("\n### {title}\n\n| Word | Fields | Defined by |\n|---|---|---|\n");
    let (mut number, mut from_end) = (sections[0].first_bit / 32, false);
    for section in sections {
        let slices: Vec<Slice> = section.slices().collect();
        for word in slices.chunk_by(|a, b| a.at / 32 == b.at / 32) {
            let place = match section.option {
                Some((name, flag)) if word[0].at == 0 => format!("{name}, if `{flag}`"),
                Some((name, _)) => format!("{name} +{}", word[0].at / 32),
                None if word.iter().any(|slice| slice.name == "ecrc") => "last".to_owned(),
                None if from_end => "after the payload".to_owned(),
                None => number.to_string(),
            };
            from_end |= word[0].width == 0;
            number += if section.option.is_none() { word[0].width.div_ceil(32) } else { 0 };
            let fields: Vec<String> = word.iter().map(|slice| cell(slice, sections)).collect();
            writeln!(table, "| {place} | {} | {} |", fields.join(", "), origin(word)).unwrap();
        }
    }
    table
}

fn cell(slice: &Slice, sections: &[Section]) -> String {
    let Slice { name, at, width, shift, .. } = *slice;
    let is_split = sections.iter().flat_map(Section::slices).any(|other| other.name == name && other.shift > 0);
    let name = if is_split { format!("`{name}[{}:{shift}]`", shift + width - 1) } else { format!("`{name}`") };
    match width {
        0 => format!("{name}: all that `len` leaves"),
        1 => format!("{name} {}", at % 32),
        2..=32 => format!("{name} {}-{}", at % 32, at % 32 + width - 1),
        _ => format!("{name}: {} bytes", width / 8),
    }
}

fn codes() -> String {
    let mut table = String::from("\n## Codes (project)\n\n| Field | Values |\n|---|---|\n");
    for field in Format::of(Operation::named("CtxId CollectiveReq").unwrap()).fields() {
        let Style::Words(words) = field.style else { continue };
        let none = (words[0].0 != 0).then(|| "0 none".to_owned());
        let words: Vec<String> =
            none.into_iter().chain(words.iter().map(|(code, word)| format!("{code} `{word}`"))).collect();
        let values = if field.name == "subject" { "as `kind`".to_owned() } else { words.join(", ") };
        writeln!(table, "| `{}` | {values} |", field.name).unwrap();
    }
    table
}

fn opcodes() -> String {
    let mut table =
        String::from("\n## Opcodes (Gen-Z 1.1, hexadecimal)\n\n| OpClass | `ocl` | Opcodes |\n|---|---|---|\n");
    let named: Vec<Operation> = Operation::all().filter(|operation| !operation.name().contains("0x")).collect();
    let halves = |operation: &Operation| operation.name().split_once(' ').unwrap();
    for class in named.chunk_by(|a, b| a.ocl == b.ocl) {
        let opcodes: Vec<String> = class.iter().map(|op| format!("{:02x} {}", op.opcode, halves(op).1)).collect();
        writeln!(table, "| {} | {:02x} | {} |", halves(&class[0]).0, class[0].ocl, opcodes.join(", ")).unwrap();
    }
    let reasons: Vec<String> = (0..64).filter_map(|code| Some(format!("{code:02x} {}", reason::name(code)?))).collect();
    let reasons: Vec<String> = reasons.chunks(4).map(|line| line.join(", ")).collect();
    table += "| Vendor-defined | 18 to 1f | |\n\n## Acknowledgment reasons (Gen-Z 1.1, hexadecimal)\n\n";
    table + &reasons.join(",\n") + ".\n"
}
