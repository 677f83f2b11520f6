//! What the commands print with: tables, JSON, times, progress and files.

use std::io::{self, BufWriter, Stdout, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use collsynth_model::printable;
use collsynth_server::describe;
pub use collsynth_server::describe::time as format_time;
use comfy_table::{Table, presets};
use indicatif::{ProgressBar, ProgressStyle};

use crate::failure::{Blame, Failure};

pub fn print_json(object: &serde_json::Value) {
    println!("{object:#}");
}

/// Aligned columns with no rules. An empty header makes a list of labelled values.
pub fn print_table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING);
    if !header.is_empty() {
        table.set_header(header);
    }
    // Before the columns are measured.
    table.add_rows(
        rows.into_iter().map(|row| Vec::from_iter(row.iter().map(|cell| printable(cell)))),
    );
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    println!("{}", table.trim_fmt());
}

/// One of the service's tables. One without rows is left out.
pub fn print_described(describe::Table { header, rows }: describe::Table) {
    let is_labelled = header.iter().any(|name| !name.is_empty());
    if !rows.is_empty() {
        print_table(if is_labelled { header } else { &[] }, rows);
    }
}

/// Several of them, with an empty line between.
pub fn print_all_described(tables: impl IntoIterator<Item = describe::Table>) {
    for (index, table) in tables.into_iter().filter(|table| !table.rows.is_empty()).enumerate() {
        if index > 0 {
            println!();
        }
        print_described(table);
    }
}

/// A line on stderr that shows long work going on. It draws on a terminal only.
pub struct Spinner(ProgressBar);

impl Spinner {
    pub fn set_message(&self, message: impl AsRef<str>) {
        self.0.set_message(printable(message.as_ref()));
    }

    /// Hides the line while `print` prints.
    pub fn suspend<T>(&self, print: impl FnOnce() -> T) -> T {
        self.0.suspend(print)
    }
}

pub fn spinner(message: String) -> Spinner {
    let style = ProgressStyle::with_template("{spinner} {elapsed} {msg}");
    let bar = ProgressBar::new_spinner()
        .with_style(style.expect("the template is valid"))
        .with_finish(indicatif::ProgressFinish::AndClear)
        .with_message(printable(&message));
    bar.enable_steady_tick(Duration::from_millis(100));
    Spinner(bar)
}

/// For long output. A reader that leaves early, such as `head`, is no error.
pub fn write_stdout(
    write: impl FnOnce(&mut BufWriter<Stdout>) -> io::Result<()>,
) -> io::Result<()> {
    let mut out = BufWriter::new(io::stdout());
    match write(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written,
    }
}

/// Whether one of a command's files goes to stdout, where its report then must not.
pub fn takes_stdout<const N: usize>(paths: [&Option<PathBuf>; N]) -> bool {
    paths.into_iter().flatten().any(|path| path == "-")
}

/// Writes the file that `-o` names, where `-` is stdout.
pub fn write_file(path: &Path, bytes: &[u8]) -> Result<(), Failure> {
    let written = if path == "-" {
        write_stdout(|out| out.write_all(bytes))
    } else {
        std::fs::write(path, bytes)
    };
    written.with_context(|| format!("cannot write {}", path.display())).bad_input()
}
