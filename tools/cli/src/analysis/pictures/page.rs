//! One self-contained HTML page: no script, and nothing fetched.

use std::fmt::{self, Display};

use super::svg::{Escaped, Figure};

/// A page, built from the top down. Everything given to it is escaped.
pub struct Page(String);

const STYLE: &str = "
body { font: 15px/1.5 Helvetica, Arial, sans-serif; color: #1f2933; max-width: 960px; margin: 32px auto; padding: 0 16px;
       overflow-wrap: anywhere; background: white }
h1 { font-size: 26px; margin-bottom: 4px }
h2 { font-size: 20px; margin-top: 40px; border-bottom: 1px solid #e1e5ea }
h3 { font-size: 15px; margin: 28px 0 8px }
svg { max-width: 100%; height: auto; display: block }
dl { display: flex; flex-wrap: wrap; gap: 10px }
dl div { background: #f5f7fa; border-radius: 6px; padding: 8px 16px }
dt { font-size: 12px; color: #616e7c }
dd { margin: 0; font-size: 20px }
table { border-collapse: collapse; font-size: 13px; margin: 12px 0; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: 3px 18px 3px 0; border-bottom: 1px solid #e1e5ea; vertical-align: top }
summary { cursor: pointer; margin-top: 24px; font-weight: bold }
.note { color: #616e7c; margin: 4px 0 }
.error { border-left: 4px solid #d55e00; background: #fdf0e7; padding: 6px 12px; margin: 6px 0 }
";

/// A longer table is cut, and says so.
const MOST_ROWS: usize = 200;

impl Page {
    pub fn new(title: impl Display) -> Self {
        let title = Escaped(title);
        Self(format!(
            "<!DOCTYPE html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
             <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
             <title>{title}</title>\n<style>{STYLE}</style>\n<h1>{title}</h1>\n"
        ))
    }

    pub fn section(&mut self, heading: impl Display) {
        self.0 += &format!("<h2>{}</h2>\n", Escaped(heading));
    }

    pub fn heading(&mut self, heading: impl Display) {
        self.0 += &format!("<h3>{}</h3>\n", Escaped(heading));
    }

    pub fn note(&mut self, text: impl Display) {
        self.0 += &format!("<p class=\"note\">{}</p>\n", Escaped(text));
    }

    pub fn error(&mut self, text: impl Display) {
        self.0 += &format!("<p class=\"error\">{}</p>\n", Escaped(text));
    }

    /// The headline numbers, each under its name.
    pub fn facts(&mut self, facts: &[(&str, String)]) {
        let fact = |(name, value): &(&str, String)| {
            format!("<div><dt>{}</dt><dd>{}</dd></div>", Escaped(name), Escaped(value))
        };
        self.0 += &format!("<dl>{}</dl>\n", facts.iter().map(fact).collect::<String>());
    }

    pub fn figure(&mut self, heading: impl Display, figure: &Figure) {
        self.heading(heading);
        self.0 += &figure.to_string();
    }

    pub fn table<const N: usize>(&mut self, header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) {
        let mut rows = rows.into_iter();
        self.0 += &format!("<table>\n{}", row("th", &header));
        rows.by_ref().take(MOST_ROWS).for_each(|cells| self.0 += &row("td", &cells));
        self.0 += "</table>\n";
        if let more @ 1.. = rows.count() {
            self.note(format_args!("{more} more rows are left out; --json has them all."));
        }
    }

    /// A table that starts closed.
    pub fn details<const N: usize>(
        &mut self,
        summary: &str,
        header: [&str; N],
        rows: impl IntoIterator<Item = [String; N]>,
    ) {
        self.0 += &format!("<details><summary>{}</summary>\n", Escaped(summary));
        self.table(header, rows);
        self.0 += "</details>\n";
    }
}

impl Display for Page {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let version = env!("CARGO_PKG_VERSION");
        let credit = format_args!("Made by genz {version}. Collective packet bodies are its own, not Gen-Z's.");
        writeln!(f, "{}<p class=\"note\"><br>{credit}</p>\n</html>", self.0)
    }
}

fn row(tag: &str, cells: &[impl Display]) -> String {
    format!("<tr>{}</tr>\n", cells.iter().map(|cell| format!("<{tag}>{}</{tag}>", Escaped(cell))).collect::<String>())
}
