//! Which RDMA ports NCCL would use, by its variables and its files of them.

use std::path::PathBuf;

/// As NCCL looks for it: in the environment, then in the user's file, and then in the machine's.
fn setting(name: &str) -> Option<String> {
    let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    let in_home = || Some(PathBuf::from(variable("HOME")?).join(".nccl.conf"));
    let files = variable("NCCL_CONF_FILE").map(PathBuf::from).or_else(in_home);
    let files = files.into_iter().chain(["/etc/nccl.conf".into()]);
    let mut texts = files.filter_map(|path| std::fs::read_to_string(path).ok());
    let in_text = |text: String| {
        text.lines()
            .find_map(|line| Some(line.strip_prefix(name)?.strip_prefix('=')?.trim().into()))
    };
    variable(name).or_else(|| texts.find_map(in_text))
}

pub struct Choice {
    pub is_off: bool,
    /// `NCCL_IB_HCA`.
    list: String,
}

impl Choice {
    pub fn read() -> Self {
        let is_off = setting("NCCL_IB_DISABLE")
            .and_then(|it| it.parse::<i64>().ok())
            .is_some_and(|it| it != 0);
        Self { is_off, list: setting("NCCL_IB_HCA").unwrap_or_default() }
    }

    /// The list has starts of names, or with `=` whole names, each with `:PORT` or for all ports.
    /// `^` turns it round.
    pub fn takes(&self, device: &str, port: &str) -> bool {
        let (excludes, list) =
            self.list.strip_prefix('^').map_or((false, &*self.list), |it| (true, it));
        let (is_exact, list) = list.strip_prefix('=').map_or((false, list), |it| (true, it));
        let fits = |entry: &str| {
            let mut fields = entry.split(':');
            let (name, wanted) =
                (fields.next().unwrap_or_default(), fields.next().unwrap_or_default());
            (name == device || !is_exact && device.starts_with(name))
                && ["", port].contains(&wanted)
        };
        let mut entries = list.split(',').filter(|entry| !entry.is_empty()).peekable();
        (entries.peek().is_none() || entries.any(fits)) != excludes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_picks_what_it_does_in_nccl() {
        let ports = [("mlx5_1", "1"), ("mlx5_1", "2"), ("mlx5_10", "1"), ("rdmap0", "1")];
        for (list, taken) in [
            ("", [true, true, true, true]),
            ("mlx5", [true, true, true, false]),
            ("mlx5_1:1,", [true, false, true, false]),
            ("=mlx5_1,rdmap0::3", [true, true, false, true]),
            ("^mlx5_1", [false, false, false, true]),
            ("^=mlx5_1:2", [true, false, true, true]),
        ] {
            let choice = Choice { is_off: false, list: list.into() };
            assert_eq!(ports.map(|(device, port)| choice.takes(device, port)), taken, "{list}");
        }
    }
}
