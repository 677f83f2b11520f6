//! Lists that come page by page.

use collsynth_server::describe::Table;
use serde_json::{Value, json};

use crate::output::{print_described, print_json};

#[derive(clap::Args)]
pub struct PageArguments {
    /// The rows on a page, up to 1000
    #[arg(long, value_name = "N", default_value_t = 100)]
    #[arg(value_parser = clap::value_parser!(i32).range(1..=1000))]
    pub limit: i32,
    /// Go on where the page before ended
    #[arg(long, value_name = "TOKEN")]
    pub page: Option<String>,
}

pub fn print_page(
    what: &str,
    objects: impl Iterator<Item = Value>,
    table: Table,
    next_page: &str,
    json: bool,
) {
    let next_page = Some(next_page).filter(|token| !token.is_empty());
    if json {
        print_json(&json!({ what: Value::from_iter(objects), "next_page": next_page }));
    } else if table.rows.is_empty() {
        eprintln!("no {what}");
    } else {
        print_described(table);
        next_page.inspect(|token| eprintln!("there are more: add --page {token}"));
    }
}
