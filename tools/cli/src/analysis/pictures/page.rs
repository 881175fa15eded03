//! One self-contained HTML page: no script, and nothing fetched.

use std::fmt::{self, Display};

use super::svg::{Escaped, Figure};

/// A page, built from the top down. Everything given to it is escaped.
pub struct Page {
    title: String,
    body: String,
}

/// Every rule names the page's own class, so that a notebook can hold it.
const STYLE: &str = "
.genz { font: 15px/1.5 Helvetica, Arial, sans-serif; color: #1f2933; max-width: 960px; margin: 32px auto; padding: 0 16px;
       overflow-wrap: anywhere; background: white }
.genz h1 { font-size: 26px; margin-bottom: 4px }
.genz h2 { font-size: 20px; margin-top: 40px; border-bottom: 1px solid #e1e5ea }
.genz h3 { font-size: 15px; margin: 28px 0 8px }
.genz svg { max-width: 100%; height: auto; display: block }
.genz dl { display: flex; flex-wrap: wrap; gap: 10px }
.genz dl div { background: #f5f7fa; border-radius: 6px; padding: 8px 16px }
.genz dt { font-size: 12px; color: #616e7c }
.genz dd { margin: 0; font-size: 20px }
.genz table { border-collapse: collapse; font-size: 13px; margin: 12px 0; font-variant-numeric: tabular-nums }
.genz th, .genz td { text-align: left; padding: 3px 18px 3px 0; border-bottom: 1px solid #e1e5ea; vertical-align: top }
.genz th { overflow-wrap: normal }
.genz summary { cursor: pointer; margin-top: 24px; font-weight: bold }
.genz .note { color: #616e7c; margin: 4px 0 }
.genz .error { border-left: 4px solid #d55e00; background: #fdf0e7; padding: 6px 12px; margin: 6px 0 }
";

/// A longer table is cut, and says so.
const MOST_ROWS: usize = 200;

impl Page {
    pub fn new(title: impl Display) -> Self {
        Self { title: Escaped(title).to_string(), body: String::new() }
    }

    /// All of it as one element, for another page to hold.
    pub fn fragment(&self) -> String {
        let (Self { title, body }, version) = (self, env!("CARGO_PKG_VERSION"));
        let credit = format_args!("Made by genz {version}. Collective packet bodies are its own, not Gen-Z's.");
        format!(
            "<div class=\"genz\">\n<style>{STYLE}</style>\n<h1>{title}</h1>\n{body}<p class=\"note\"><br>{credit}</p>\n</div>"
        )
    }

    pub fn section(&mut self, heading: impl Display) {
        self.body += &format!("<h2>{}</h2>\n", Escaped(heading));
    }

    pub fn heading(&mut self, heading: impl Display) {
        self.body += &format!("<h3>{}</h3>\n", Escaped(heading));
    }

    pub fn note(&mut self, text: impl Display) {
        self.body += &format!("<p class=\"note\">{}</p>\n", Escaped(text));
    }

    pub fn error(&mut self, text: impl Display) {
        self.body += &format!("<p class=\"error\">{}</p>\n", Escaped(text));
    }

    /// The headline numbers, each under its name.
    pub fn facts(&mut self, facts: &[(&str, String)]) {
        let fact = |(name, value): &(&str, String)| {
            format!("<div><dt>{}</dt><dd>{}</dd></div>", Escaped(name), Escaped(value))
        };
        self.body += &format!("<dl>{}</dl>\n", facts.iter().map(fact).collect::<String>());
    }

    pub fn figure(&mut self, heading: impl Display, figure: &Figure) {
        self.heading(heading);
        self.body += &figure.to_string();
    }

    pub fn table<const N: usize>(&mut self, header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) {
        let mut rows = rows.into_iter();
        self.body += &format!("<table>\n{}", row("th", &header));
        rows.by_ref().take(MOST_ROWS).for_each(|cells| self.body += &row("td", &cells));
        self.body += "</table>\n";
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
        self.body += &format!("<details><summary>{}</summary>\n", Escaped(summary));
        self.table(header, rows);
        self.body += "</details>\n";
    }
}

impl Display for Page {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "<!DOCTYPE html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">")?;
        writeln!(f, "<meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">")?;
        writeln!(f, "<title>{}</title>\n{}\n</html>", self.title, self.fragment())
    }
}

fn row(tag: &str, cells: &[impl Display]) -> String {
    format!("<tr>{}</tr>\n", cells.iter().map(|cell| format!("<{tag}>{}</{tag}>", Escaped(cell))).collect::<String>())
}
