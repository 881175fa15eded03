//! Drawing: a figure, its shapes, and the axes and numbers on it.
//!
//! Every style is an attribute, so a figure looks the same in a page, in a paper and in an editor.

use std::fmt::{self, Display};

/// Of every figure.
pub const WIDTH: f64 = 960.0;

pub const INK: &str = "#1f2933";
pub const MUTED: &str = "#616e7c";
pub const FAINT: &str = "#e1e5ea";
pub const ALARM: &str = "#a02c00";

/// Okabe and Ito's colours, which stay apart for colour-blind readers.
pub const PALETTE: [&str; 7] = ["#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#000000"];

/// Shapes that tell curves apart without colour, as paths from their middle.
pub const MARKERS: [&str; 8] = [
    DOT,
    "m-3.8,-3.8h7.6v7.6h-7.6z",
    "m0,-5.2l5,9h-10z",
    DIAMOND,
    "m0,5.2l5,-9h-10z",
    CROSS,
    "m-1.5,-5h3v3.5h3.5v3h-3.5v3.5h-3v-3.5h-3.5v-3h3.5z",
    "m5.2,0l-9,5v-10z",
];
pub const DOT: &str = "m-4,0a4,4 0 1 0 8,0a4,4 0 1 0 -8,0z";
pub const DIAMOND: &str = "m0,-5.2l5.2,5.2l-5.2,5.2l-5.2,-5.2z";
pub const CROSS: &str = "m0,-2l3,-3l2,2l-3,3l3,3l-2,2l-3,-3l-3,3l-2,-2l3,-3l-3,-3l2,-2z";

pub type Point = (f64, f64);

/// What stands before a name in a legend.
#[derive(Clone, Copy)]
pub enum Key {
    Fill(&'static str),
    Line(&'static str),
    /// A shape and its colour.
    Marker(&'static str, &'static str),
    /// The same, on a line with these dashes.
    Curve(&'static str, &'static str, &'static str),
}

/// Text that stays text in HTML and SVG.
pub struct Escaped<T>(pub T);

/// A drawing of the common width.
#[derive(Clone, Debug, Default)]
pub struct Figure {
    pub height: f64,
    body: String,
}

/// Which part of a text lies at its point.
#[derive(Clone, Copy)]
pub enum Anchor {
    Start,
    Middle,
    End,
}

impl Figure {
    /// Figures one under another, each under its heading.
    pub fn stack<'a>(parts: impl IntoIterator<Item = (&'a str, &'a Figure)>) -> Self {
        let mut all = Self::default();
        for (heading, part) in parts {
            let top = all.height;
            all.element(
                "text",
                format_args!(r#"x="8" y="{}" font-size="15" font-weight="bold""#, top + 22.0),
                clipped(heading, 96),
            );
            all.body += &format!("<g transform=\"translate(0 {})\">\n{}</g>\n", top + 32.0, part.body);
            all.height += part.height + 40.0;
        }
        all
    }

    pub fn text(&mut self, (x, y): Point, anchor: Anchor, colour: &str, text: impl Display) {
        let anchor = ["start", "middle", "end"][anchor as usize];
        let place = format_args!(r#"x="{x:.1}" y="{:.1}" text-anchor="{anchor}" fill="{colour}""#, y + 4.0);
        self.element("text", place, text);
    }

    /// Bold text on a white ground, so that lines pass behind it.
    pub fn heading(&mut self, (x, y): Point, colour: &str, text: impl Display) {
        let halo = r#"stroke="white" stroke-width="5" stroke-linejoin="round" paint-order="stroke""#;
        self.element(
            "text",
            format_args!(r#"x="{x:.1}" y="{:.1}" fill="{colour}" font-weight="bold" {halo}"#, y + 4.0),
            text,
        );
    }

    /// Text that reads upwards, around its middle.
    pub fn upright(&mut self, (x, y): Point, text: impl Display) {
        let place =
            format_args!(r#"transform="translate({x:.1} {y:.1}) rotate(-90)" text-anchor="middle" fill="{INK}""#);
        self.element("text", place, text);
    }

    /// A filled rectangle. Like the other shapes, it shows its `tip` under the pointer.
    pub fn rect(&mut self, (x, y): Point, (width, height): Point, colour: &str, tip: impl Display) {
        let place = format_args!(r#"x="{x:.1}" y="{y:.1}" width="{width:.1}" height="{height:.1}" fill="{colour}""#);
        self.shape("rect", place, tip);
    }

    pub fn dot(&mut self, (x, y): Point, radius: f64, colour: &str, tip: impl Display) {
        self.shape("circle", format_args!(r#"cx="{x:.1}" cy="{y:.1}" r="{radius:.1}" fill="{colour}""#), tip);
    }

    pub fn line(&mut self, points: &[Point], width: f64, colour: &str, tip: impl Display) {
        let stroke = format_args!(r#"stroke="{colour}" stroke-width="{width:.1}""#);
        self.path(&format!("M{}", coordinates(points)), stroke, tip);
    }

    /// An unfilled path, with its stroke's attributes.
    pub fn path(&mut self, data: &str, stroke: impl Display, tip: impl Display) {
        self.shape("path", format_args!(r#"d="{data}" fill="none" {stroke}"#), tip);
    }

    pub fn curve(&mut self, points: &[Point], colour: &str, dashes: &str, tip: impl Display) {
        let stroke = format_args!(r#"stroke="{colour}" stroke-width="2" stroke-dasharray="{dashes}""#);
        self.path(&format!("M{}", coordinates(points)), stroke, tip);
    }

    pub fn marker(&mut self, (x, y): Point, shape: &str, colour: &str, tip: impl Display) {
        let place = format_args!(r#"d="M{x:.1},{y:.1}{shape}" fill="{colour}" stroke="{INK}" stroke-width="0.7""#);
        self.shape("path", place, tip);
    }

    /// Columns one pixel wide that stand on a line from this point, each a share of `height`.
    pub fn area(&mut self, (x, y): Point, height: f64, shares: &[f64], colour: &str, tip: impl Display) {
        let tops = Vec::from_iter(shares.iter().map(|share| ((y - share * height) * 4.0).round() / 4.0));
        let steps: String = tops.chunk_by(|a, b| a == b).map(|run| format!("V{}h{}", run[0], run.len())).collect();
        let base = (y * 4.0).round() / 4.0;
        self.shape("path", format_args!(r#"d="M{x},{base}{steps}V{base}z" fill="{colour}""#), tip);
    }

    /// Adds rows of keys at the bottom.
    pub fn legend(&mut self, left: f64, keys: impl IntoIterator<Item = (Key, impl AsRef<str>)>) {
        let mut x = left;
        for (key, name) in keys {
            let (name, size) = (clipped(name.as_ref(), 96), if matches!(key, Key::Curve(..)) { 40.0 } else { 14.0 });
            let room = size + 16.0 + width(&name);
            if x > left && x + room > WIDTH {
                (x, self.height) = (left, self.height + 18.0);
            }
            let y = self.height + 10.0;
            match key {
                Key::Fill(colour) => self.rect((x, y - 6.0), (size, 12.0), colour, ""),
                Key::Line(colour) => self.curve(&[(x, y), (x + size, y)], colour, "none", ""),
                Key::Marker(shape, colour) => self.marker((x + size / 2.0, y), shape, colour, ""),
                Key::Curve(shape, colour, dashes) => {
                    self.curve(&[(x, y), (x + size, y)], colour, dashes, "");
                    self.marker((x + size / 2.0, y), shape, colour, "");
                }
            }
            self.text((x + size + 5.0, y), Anchor::Start, INK, name);
            x += room;
        }
        self.height += 22.0;
    }

    /// Adds a line of small print at the bottom.
    pub fn note(&mut self, left: f64, text: impl Display) {
        self.text((left, self.height + 8.0), Anchor::Start, MUTED, text);
        self.height += 18.0;
    }

    fn shape(&mut self, tag: &str, attributes: impl Display, tip: impl Display) {
        self.body += &match Escaped(tip).to_string() {
            tip if tip.is_empty() => format!("<{tag} {attributes}/>\n"),
            tip => format!("<{tag} {attributes}><title>{tip}</title></{tag}>\n"),
        };
    }

    fn element(&mut self, tag: &str, attributes: impl Display, text: impl Display) {
        self.body += &format!("<{tag} {attributes}>{}</{tag}>\n", Escaped(text));
    }
}

impl Display for Figure {
    /// As an `svg` element, which is also a whole file.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (height, body) = (self.height.ceil(), &self.body);
        write!(f, r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" "#)?;
        writeln!(f, r#"viewBox="0 0 {WIDTH} {height}" font-family="Helvetica, Arial, sans-serif" font-size="12">"#)?;
        writeln!(f, "<rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n{body}</svg>")
    }
}

impl<T: Display> Display for Escaped<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.to_string().chars().try_for_each(|c| match c {
            '&' | '<' | '>' | '"' | '\'' => write!(f, "&#{};", c as u32),
            // XML cannot hold these, even escaped.
            '\0'..='\x08' | '\x0b' | '\x0c' | '\x0e'..='\x1f' | '\u{fffe}' | '\u{ffff}' => f.write_str("\u{fffd}"),
            c => write!(f, "{c}"),
        })
    }
}

/// Round values from 0 to `most`, about `wanted` of them.
pub fn ticks(most: f64, wanted: f64) -> impl Iterator<Item = f64> {
    let rough = most / wanted;
    let decade = 10f64.powf(rough.log10().floor());
    let step =
        [1.0, 2.0, 5.0].map(|times| times * decade).into_iter().find(|&step| step >= rough).unwrap_or(10.0 * decade);
    (0..=(most / step + 1e-9) as u32).map(move |nth| if nth == 0 { 0.0 } else { f64::from(nth) * step })
}

/// To about three significant digits.
pub fn number(value: f64) -> String {
    let decimals = (2.0 - value.abs().log10().floor()).clamp(0.0, 9.0) as usize;
    let text = format!("{value:.decimals$}");
    if decimals == 0 { text } else { text.trim_end_matches('0').trim_end_matches('.').into() }
}

pub fn time(ns: f64) -> String {
    scaled(ns, 1000.0, &["ns", "µs", "ms", "s"])
}

pub fn size(bytes: f64) -> String {
    scaled(bytes, 1024.0, &["B", "KiB", "MiB", "GiB", "TiB"])
}

/// About how wide a text is, in the widest of the fonts that a reader is likely to have.
pub fn width(text: &str) -> f64 {
    let of = |c| match c {
        ' ' | '.' | ',' | ':' | ';' | 'i' | 'j' | 'l' | 't' | 'f' | 'r' | '-' | '(' | ')' => 4.6,
        'm' | 'w' | 'M' | 'W' | '%' | '=' | '+' | '\u{100}'.. => 12.0,
        'A'..='Z' => 8.8,
        _ => 7.7,
    };
    text.chars().map(of).sum()
}

/// At most `most` characters of a name, so that it keeps to its place.
pub fn clipped(name: &str, most: usize) -> String {
    if name.chars().count() <= most { name.into() } else { name.chars().take(most - 1).chain(['…']).collect() }
}

fn scaled(value: f64, base: f64, units: &[&str]) -> String {
    let power = (1..units.len()).take_while(|&power| value >= base.powi(power as i32)).count();
    format!("{} {}", number(value / base.powi(power as i32)), units[power])
}

fn coordinates(points: &[Point]) -> String {
    points.iter().map(|(x, y)| format!("{x:.1},{y:.1}")).collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_short_and_ticks_are_round() {
        assert_eq!([0.0, 999.0, 2_504.0, 3e9].map(time), ["0 ns", "999 ns", "2.5 µs", "3 s"]);
        assert_eq!([100.0, 1536.0].map(size), ["100 B", "1.5 KiB"]);
        assert_eq!(ticks(1030.0, 6.0).collect::<Vec<_>>(), [0.0, 200.0, 400.0, 600.0, 800.0, 1000.0]);
        assert_eq!(ticks(0.0, 6.0).collect::<Vec<_>>(), [0.0]);
    }
}
