//! Lists that come page by page.

use collsynth_server::describe::Table;
use serde_json::{Value, json};

use crate::output::{print_all_described, print_json};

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

/// Each list has its name, its objects for JSON, and its table. The pages are those of the first.
pub fn print_page<const N: usize>(lists: [(&str, Value, Table); N], next_page: &str, json: bool) {
    let next_page = Some(next_page).filter(|token| !token.is_empty());
    if json {
        let mut object = Value::from_iter(lists.map(|(name, objects, _)| (name, objects)));
        object["next_page"] = json!(next_page);
        print_json(&object);
    } else if lists.iter().all(|(.., table)| table.rows.is_empty()) {
        eprintln!("no {}", lists[0].0);
    } else {
        print_all_described(lists.map(|(.., table)| table));
        next_page.inspect(|token| eprintln!("there are more: add --page {token}"));
    }
}
