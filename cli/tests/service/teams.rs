//! Named tokens, and tokens and certificates that change while the server runs.

use std::fs::{self, File};
use std::path::Path;
use std::process::{Command, Output};

use collsynth_client::{Client, ConnectOptions, v1};
use nix::sys::signal::Signal;
use tempfile::TempDir;

use crate::postgres::Postgres;
use crate::support::*;

/// Each caller has a token's file under its own name.
struct Site {
    server: Server,
    folder: TempDir,
    _postgres: Postgres,
}

fn token(caller: &str) -> String {
    format!("{caller}-0123456789abcdef")
}

/// Takes each caller with its line, in which `TOKEN` stands for its token.
fn write_tokens(folder: &Path, callers: &[(&str, &str)]) {
    let lines = callers.iter().map(|(caller, line)| line.replace("TOKEN", &token(caller)) + "\n");
    fs::write(folder.join("tokens"), String::from_iter(lines)).unwrap();
    callers.iter().for_each(|(caller, _)| fs::write(folder.join(caller), token(caller)).unwrap());
}

fn shell(folder: &Path, script: &str) {
    let output = Command::new("bash").args(["-ec", script]).current_dir(folder).output().unwrap();
    assert!(output.status.success(), "{output:?}");
}

/// As the manual says, for this machine.
fn make_certificate(folder: &Path, days: i32) {
    let manual = include_str!("../../../docs/operating.md");
    let command = manual.split("```bash\n").find(|block| block.starts_with("openssl req")).unwrap();
    let command = command.split("```").next().unwrap();
    shell(folder, &command.replace("DNS:plans.example.org", "IP:127.0.0.1"));
    // `req` makes none that has expired.
    shell(
        folder,
        &format!("openssl x509 -in cert.pem -key key.pem -days {days} -out new; mv new cert.pem"),
    );
}

impl Site {
    fn start(callers: &[(&str, &str)]) -> Self {
        let (postgres, folder) = (Postgres::start(), TempDir::new().unwrap());
        write_tokens(folder.path(), callers);
        make_certificate(folder.path(), 365);
        let flags = "--tokens tokens --tls-cert cert.pem --tls-key key.pem";
        let mut serve = collsynth(&format!("serve --database-url {} {flags}", postgres.url));
        serve.current_dir(&folder).env("COLLSYNTH_LOG", "collsynth=info");
        let server = Server::start(serve.stderr(File::create(folder.path().join("log")).unwrap()));
        Self { server, folder, _postgres: postgres }
    }

    fn run(&self, caller: &str, words: &str) -> Output {
        let flags =
            format!("--server {} --token-file {caller} --ca-file cert.pem", self.server.url);
        collsynth(&format!("{words} {flags}")).current_dir(&self.folder).output().unwrap()
    }

    fn may(&self, caller: &str, words: &str) -> bool {
        self.run(caller, words).status.success()
    }

    async fn client(&self, caller: &str) -> Client {
        let file = |name| Some(self.folder.path().join(name));
        let options =
            ConnectOptions { token_file: file(caller), ca_file: file("cert.pem"), insecure: false };
        Client::connect(&self.server.url, &options).await.unwrap()
    }

    fn has_logged(&self, words: &[&str]) -> bool {
        let log = fs::read_to_string(self.folder.path().join("log")).unwrap();
        log.lines().any(|line| words.iter().all(|word| line.contains(word)))
    }
}

#[tokio::test]
async fn only_its_team_or_an_operator_ends_a_job_and_the_log_says_who() {
    let site = Site::start(&[
        ("vision", "scheduler TOKEN vision"),
        ("vision2", "scheduler TOKEN vision"),
        ("speech", "scheduler TOKEN speech"),
        ("nameless", "scheduler TOKEN"),
        ("ops", "operator TOKEN night-shift"),
    ]);
    let create = |id: &str| format!("job create {id} --ranks a:0,1 --need allreduce:1M");
    for (caller, id) in [("vision", "one"), ("vision", "two"), ("nameless", "three")] {
        assert!(site.may(caller, &create(id)));
    }
    for (caller, words) in
        [("speech", "job end one"), ("nameless", "job end one"), ("speech", &create("one"))]
    {
        let said = String::from_utf8(site.run(caller, words).stderr).unwrap();
        assert!(said.contains("job one belongs to vision"), "{said}");
    }
    assert!(!site.may("speech", "job end three"));
    let listed = site.run("speech", "job list --team vision --json").stdout;
    let listed: serde_json::Value = serde_json::from_slice(&listed).unwrap();
    let jobs = listed["jobs"]
        .as_array()
        .unwrap()
        .iter()
        .map(|job| format!("{} {}", job["id"], job["team"]));
    assert_eq!(Vec::from_iter(jobs), [r#""two" "vision""#, r#""one" "vision""#]);
    for (caller, id) in [("vision2", "one"), ("ops", "two"), ("nameless", "three")] {
        assert!(site.may(caller, &format!("job end {id}")));
    }

    let client = site.client("ops").await;
    let id = client.request_plan(&small(0), NO_SEARCH).await.unwrap().plan.id;
    for (verb, deed) in [
        ("pin", " pinned"),
        ("unpin", "unpinned"),
        ("cancel", "cancelled"),
        ("ban", "banned"),
        ("evict", "evicted"),
    ] {
        assert!(site.may("ops", &format!("cache {verb} {id}")));
        assert!(site.has_logged(&[deed, "operator night-shift"]), "{verb}");
    }
    assert!(site.has_logged(&["fixing", "one", "scheduler vision"]));
    assert!(site.has_logged(&["ended", "two", "operator night-shift"]));
    assert!(site.has_logged(&["ended", "three", "scheduler #"]));
    assert!(!site.has_logged(&["0123456789abcdef"]));
}

#[tokio::test]
async fn an_agents_token_speaks_only_for_its_nodes() {
    let site = Site::start(&[
        ("rack", "agent TOKEN gpu[08-10],spare"),
        ("any", "agent TOKEN"),
        ("team", "scheduler TOKEN vision"),
    ]);
    assert!(site.may("team", "job create j --ranks gpu09:0,1 --need allreduce:1M"));
    for (caller, node, may) in [
        ("rack", "gpu09", true),
        ("rack", "gpu11", false),
        ("any", "gpu11", true),
        ("team", "gpu12", false),
    ] {
        let (client, node) = (site.client(caller).await, node.to_owned());
        let source = Some(v1::topology_source::Source::Name("dgx1".into()));
        let topology = Some(v1::TopologySource { source, ..Default::default() });
        let register = v1::RegisterNodeRequest {
            node: node.clone(),
            topology,
            device: "host".into(),
            ..Default::default()
        };
        let gone = v1::JobReport { id: "gone".into(), version: "1".into(), ..Default::default() };
        let check_in =
            v1::CheckInRequest { node: node.clone(), jobs: vec![gone], ..Default::default() };
        let mut results = vec![
            client.register_node(register).await.map(drop),
            client.check_in(check_in).await.map(drop),
            client
                .report(v1::ReportRequest { node: node.clone(), id: 1, jobs: Vec::new() })
                .await
                .map(drop),
        ];
        if caller != "team" {
            results.push(client.job_on("j", &node).await.map(drop));
        }
        for result in results {
            let refusal = result.err().map(|error| error.reason().unwrap());
            assert_eq!(
                refusal.as_deref(),
                (!may).then_some("NOT_YOUR_NODE"),
                "{caller} for {node}"
            );
        }
    }
}

#[tokio::test]
async fn changed_tokens_count_without_a_restart_and_a_bad_file_changes_nothing() {
    let site = Site::start(&[("old", "operator TOKEN")]);
    let connected = site.client("old").await;
    connected.stats().await.unwrap();
    write_tokens(site.folder.path(), &[("new", "operator TOKEN")]);
    site.server.process.signal(Signal::SIGHUP);
    until(async || site.may("new", "cache stats")).await;
    assert_eq!(connected.stats().await.unwrap_err().reason().unwrap(), "TOKEN_UNKNOWN");

    write_tokens(site.folder.path(), &[("old", "admin TOKEN")]);
    until(async || site.has_logged(&["ERROR", "cannot use tokens", "line 1"])).await;
    assert!(site.may("new", "cache stats") && !site.may("old", "cache stats"));
}

#[tokio::test]
async fn the_server_tells_of_its_certificates_end_and_takes_a_new_one() {
    let site = Site::start(&[("ops", "operator TOKEN")]);
    assert!(site.may("ops", "cache stats") && !site.has_logged(&["the certificate"]));
    make_certificate(site.folder.path(), -1);
    until(async || site.has_logged(&["ERROR", "the certificate expired"])).await;
    let said = String::from_utf8(site.run("ops", "cache stats").stderr).unwrap();
    assert!(said.to_lowercase().contains("expired"), "{said}");

    make_certificate(site.folder.path(), 3);
    until(async || site.has_logged(&["WARN", "the certificate expires"])).await;
    assert!(site.may("ops", "cache stats"));
    let curl = format!(
        "curl -f --noproxy '*' --cacert cert.pem -u me:{} {}/metrics",
        token("ops"),
        site.server.url
    );
    let seconds = format!("$({curl} | sed -n 's/^collsynth_certificate_expiry_seconds //p')");
    shell(site.folder.path(), &format!("test $(( ({seconds} - $(date +%s) + 3600) / 86400 )) = 3"));
}
