//! What the agent and the server keep on disk, beside files that are not theirs.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::postgres::{Postgres, program};
use crate::support::*;

const ASK: &str = "plan allreduce -t ring:3 -s 1K --budget 0s";

/// Writes files whose content is given or is their own name, and returns a check that they are there.
fn plant(root: &Path, files: &[(&str, Option<&str>)]) -> impl Fn() + use<> {
    let files =
        files.iter().map(|&(name, text)| (root.join(name), text.unwrap_or(name).to_owned()));
    let files: Vec<_> = files.collect();
    for (path, text) in &files {
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    move || {
        for (path, text) in &files {
            assert_eq!(fs::read_to_string(path).ok().as_ref(), Some(text), "{path:?}");
        }
    }
}

/// Fault 23.
#[tokio::test]
async fn an_agent_removes_and_replaces_only_what_it_has_staged() {
    let postgres = Postgres::start();
    let (server, folder) = (Server::on(&postgres, ""), TempDir::new().unwrap());
    let by_hand = r#"{"format_version": 1, "id": "mine", "ranks": [], "groups": []}"#;
    let assert_kept = plant(
        folder.path(),
        &[
            ("lock", None),
            ("unfinished/thesis.txt", None),
            ("jobs/other/job.json", Some("{}")),
            ("jobs/other/results.csv", None),
            ("jobs/mine/job.json", Some(by_hand)),
            ("jobs/shared/notes.txt", None),
        ],
    );
    let checkpoint = fs::File::create(folder.path().join("jobs/other/checkpoint")).unwrap();
    checkpoint.set_len(3 << 30).unwrap();
    let agent = Agent::start_in(folder, &server.url, "a", "-t ring:3").await;
    assert_eq!(create_job(&server, "shared", "a:0-2")["stagings"][0]["state"], "staged");
    let blocked = create_job(&server, "other", "a:0-2");
    assert!(blocked["stagings"][0]["message"].as_str().unwrap().contains("no agent has staged"));
    let mut copy = Command::new("cp");
    copy.arg("-r").args([agent.job_folder("shared"), agent.job_folder("copy")]).status().unwrap();

    server.json("job end shared");
    server.json("job end other");
    let files_of = |job| fs::read_dir(agent.job_folder(job)).unwrap().count();
    until(async || files_of("shared") == 1).await;
    assert_eq!(files_of("copy"), 3);
    assert_kept();
}

/// Fault 23.
#[tokio::test]
async fn an_old_jobs_folder_is_not_taken_for_a_new_job_with_its_id() {
    let (first, second) = (Postgres::start(), Postgres::start());
    let server = Server::on(&first, "");
    let agent = Agent::start(&server.url, "a", "-t ring:4").await;
    create_job(&server, "7", "a:0,1");
    let folder = agent.stop().await;

    let server = Server::on(&second, "");
    let stand_by = Agent::start(&server.url, "a", "-t ring:4").await;
    stand_by.process.signal(nix::sys::signal::Signal::SIGSTOP);
    server.json(
        "job create 7 --ranks a:0-3 --need allreduce:1M --prefer-plans --budget 0s --deadline 3s",
    );
    drop(stand_by);
    second.execute("update nodes set seen_at = now() - interval '1 minute'").await;
    let agent = Agent::start_in(folder, &server.url, "a", "-t ring:4").await;
    until(async || server.json("job show 7")["stagings"][0]["state"] == "staged").await;
    let index = agent.index("7");
    assert_eq!(index["ranks"].as_array().unwrap().len(), 4);
    let plans = usize::from(index["groups"][0]["bindings"][0]["file"].is_string());
    assert_eq!(fs::read_dir(agent.job_folder("7")).unwrap().count(), 1 + plans);
}

fn private_server(data: &Path, programs: &[&Path]) -> Command {
    let mut serve = collsynth("serve --data-dir");
    serve.arg(data).env("COLLSYNTH_POSTGRES", std::env::join_paths(programs).unwrap());
    serve
}

fn refusal(mut serve: Command) -> String {
    let mut process = Process::start(
        serve.args(["--listen", "127.0.0.1:0"]).stderr(std::process::Stdio::piped()),
    );
    process.refusal(3)
}

/// Fault 24.
#[tokio::test]
async fn a_server_leaves_alone_other_files_and_a_postgres_that_was_started_by_hand() {
    let data = TempDir::new().unwrap();
    fs::set_permissions(&data, std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    let assert_kept = plant(data.path(), &[("serve.lock", None), ("postgres.new/base", None)]);
    Server::start(&mut private_server(data.path(), &[])).process.stop().await;
    assert_kept();
    fs::write(data.path().join("collsynth-backup.dump"), "from elsewhere").unwrap();
    Server::start(&mut private_server(data.path(), &[])).process.stop().await;
    assert_eq!(
        fs::read(data.path().join("collsynth-backup.dump.kept-1")).unwrap(),
        b"from elsewhere"
    );

    let cluster = data.path().join("postgres");
    let pg_ctl = |words: &[&str]| {
        let (mut command, owner) = (Command::new(program("pg_ctl")), cluster.metadata().unwrap());
        command.uid(owner.uid()).gid(owner.gid()).current_dir(&cluster);
        command.args(words).args(["-w", "-D", ".", "-l", "by-hand.log"]).output().unwrap().status
    };
    assert!(pg_ctl(&["start", "-o", &format!("-h '' -k {}", cluster.display())]).success());
    let pid_file = fs::read(cluster.join("postmaster.pid")).unwrap();
    let said = std::panic::catch_unwind(|| refusal(private_server(data.path(), &[])));
    let is_kept = fs::read(cluster.join("postmaster.pid")).ok() == Some(pid_file);
    assert!(pg_ctl(&["stop"]).success() && is_kept);
    assert!(said.unwrap().contains("did not start runs on"));
    Server::start(&mut private_server(data.path(), &[])).process.stop().await;
}

/// Fault 24.
#[tokio::test]
async fn the_private_database_moves_to_a_newer_postgres_with_or_without_the_old_one() {
    let Some(new) = crate::needs::path_from("COLLSYNTH_NEWER_POSTGRES") else { return };
    let old: PathBuf = program("postgres").parent().unwrap().into();
    let (old, new) = (old.as_path(), new.as_path());
    for (is_killed, programs) in [(false, vec![new]), (true, vec![old, new])] {
        let data = TempDir::new().unwrap();
        let version = || fs::read_to_string(data.path().join("postgres/PG_VERSION")).unwrap();
        Server::start(&mut private_server(data.path(), &[old])).process.stop().await;
        let mut server = Server::start(&mut private_server(data.path(), &[old]));
        let (id, old_version) = (server.json(ASK)["id"].clone(), version());
        server.json(&format!("cache pin {}", id.as_str().unwrap()));
        if is_killed {
            drop(server);
            // The last dump lacks the pin, however new a copy makes it look.
            let dump = data.path().join("collsynth-backup.dump");
            fs::write(&dump, fs::read(&dump).unwrap()).unwrap();
            let said = refusal(private_server(data.path(), &[new]));
            assert!(said.contains(&format!("postgresql={}", old_version.trim())), "{said}");
        } else {
            server.process.stop().await;
        }

        let mut server = Server::start(&mut private_server(data.path(), &programs));
        assert_ne!(version(), old_version);
        let pinned: Value = server.json("cache list --pinned");
        assert_eq!((&pinned["entries"][0]["plan"]["id"], &server.json(ASK)["id"]), (&id, &id));
        assert_eq!(server.json("plan gather -t ring:3 -s 1K --budget 0s")["cached"], false);
        assert!(data.path().join(format!("postgres-{}.old-1/base", old_version.trim())).exists());
        server.process.stop().await;
    }
}
